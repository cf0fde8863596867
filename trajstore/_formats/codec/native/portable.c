/* The path for any processor. */
#include "kernel.h"
#include "path.h"

const Path portable_path = PATH("portable");
