"""Shows that the guarantees' tests can fail: takes each guard out of a copy, and runs its test.

python tests/support/remove_guards.py
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKED = "_formats/packed"
# The file, the guard, what takes its place, and the test that must then fail.
GUARDS = [
    (f"{PACKED}/log/commits.py", "None if self._may_be_torn(trailer) else ", "", "power_cut_at"),
    (f"{PACKED}/log/commits.py", "        return False\n\n    def before", "        return True\n\n    def before", "one_bad_byte"),
    (f"{PACKED}/log/commits.py", "max(trusted, trailer.synced)", "trusted", "lost_sector"),
    (f"{PACKED}/log/appender.py", "        self._file.sync()\n", "", "power_cut_at"),
    (f"{PACKED}/log/appender.py", "            self._rewrite_unsynced()\n", "            pass\n", "failed_sync"),
    (f"{PACKED}/log/appender.py", "if why := self._file.lost():", "if why := None:", "both_writers"),
    (f"{PACKED}/log/appender.py", "return before if all(map(plain.is_whole, covered)) else last", "return before", "any_place"),
    (f"{PACKED}/log/parity.py", "-(-RUN // block) + 1)", "-(-RUN // block))", "any_place"),
    (f"{PACKED}/salvage/rebuilding.py", "certain=one.offset >= last_hole", "certain=True", "random_histories"),
    ("_formats/tar.py", "not is_blank(source, end, size))", "False)", "unknown_origin"),
    ("_formats/tar.py", "keep_zeros or ", "", "zeroed_end_is_told"),
    ("_formats/tar.py", "(end + len(END_MARKER)) % RECORD == 0", "False", "where_padding_would"),
    (f"{PACKED}/salvage/rebuilding.py", "names |= self._name_in_frames(number)", "pass", "lost_restart"),
    (f"{PACKED}/salvage/rebuilding.py", "max(holes) > safe_until", "False", "lost_restart"),
    ("_frameworks/capture.py", "        registry.load_all()\n", "", "nothing_is_imported"),
    ("_storage/owned.py", "self.go_on_in_a_copy(SHARED, self._size)", "pass", "middle_of_a_frame"),
    (f"{PACKED}/frames/decoder.py", "!= place.record.digest", "is None", "forged_claims"),
    (f"{PACKED}/frames/plans.py", " or len(found) > limits.CHAIN", "", "overlong_chain"),
    (f"{PACKED}/log/pages.py", " and checksum(data) == self.checksum", "", "flip_every"),
    (f"{PACKED}/log/pages.py", " or least_length(size) > len(data)", "", "page_bomb"),
    (f"{PACKED}/log/pages.py", "if found.end > before:", "if False:", "form_a_cycle"),
    (f"{PACKED}/log/audit.py", "if not log.is_whole(trailer):", "if False:", "verify_sees"),
    (f"{PACKED}/archive.py", "last_commit(trusted=known.end)", "last_commit() and known", "refresh_costs"),
    ("_base/system.py", "fcntl.LOCK_EX", "fcntl.LOCK_SH", "second_writer_changes"),
    ("_storage/local.py", "system.after_fork(_drop_inherited_locks)", "", "forked"),
    ("_history/failures.py", "            self._unreported.append((action, error))\n", "", "raised_by_close"),
    ("_history/writer.py", "if standing := self._failures.standing():", "if standing := None:", "raised_by_close"),
    ("_formats/opening.py", "commits.read_header(MendingSource(lock, warn=False))", "pass", "refused_untouched"),
    ("_frameworks/keras/resolve.py", "if self.safe_mode and not safety.is_model_part(thing):", "if False:", "names_code"),
    ("_base/text.py", "if text.isprintable():", "if True:", "terminal_escapes"),
]  # fmt: skip


def survives(file, guard, instead, test):
    with tempfile.TemporaryDirectory() as folder:
        for name in ("trajstore", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("*.pyc"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        source = Path(folder, "trajstore", file)
        assert source.read_text().count(guard) == 1, f"{file} no longer has {guard!r} once"
        source.write_text(source.read_text().replace(guard, instead))
        command = [sys.executable, "-m", "pytest", "-n0", "-x", "tests/guarantees", "-k", test]
        return subprocess.run(command, cwd=folder, capture_output=True).returncode != 1


if __name__ == "__main__":
    unnoticed = [one for one in GUARDS if survives(*one)]
    print(
        *unnoticed,
        f"{len(GUARDS) - len(unnoticed)} of {len(GUARDS)} removals were noticed",
        sep="\n",
    )
    sys.exit(bool(unnoticed))
