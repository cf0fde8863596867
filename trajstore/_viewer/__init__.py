"""`trajstore view`: a page that asks questions, and a server or a file that answers them."""
