# What the full tier needs beyond the quick one. tests/run sources this, and calls install_full.

# TensorFlow 2.15 and several of the lower bounds have no wheels for a newer Python.
find_old_python() {
  local name is_old='import sys; sys.exit(sys.version_info[:2] not in [(3, 10), (3, 11)])'
  local names=(.venv/bin/python python3 python3.11 python3.10)
  [ -z "${OLD_PYTHON:-}" ] || names=("$OLD_PYTHON")
  for name in "${names[@]}"; do
    if "$name" -c "$is_old" 2>/dev/null; then
      echo "$name"
      return
    fi
  done
  echo "The full tier needs Python 3.10 or 3.11 too, for keras_gtar and the lower bounds." >&2
  echo "Set OLD_PYTHON to one. Tried: ${names[*]}" >&2
  return 1
}

# The real keras_gtar, as a judge.
install_keras_gtar() {
  local judge=.venv/keras_gtar lock=$locks/keras_gtar.txt
  "$1" -m venv --clear --without-pip $judge
  uv_install $judge --requirements $lock
  CFLAGS=-O0 CXXFLAGS=-O0 uv_install $judge --constraints $lock --no-build-isolation gtar==1.1.7
  uv_install $judge --no-deps keras_gtar==1.1.0
}

# For tests/test_lower_bounds.py.
install_lowest() {
  local name
  for name in lowest lowest_trainers; do
    "$1" -m venv --clear --without-pip .venv/$name
    uv_install .venv/$name --requirements $locks/$name.txt
  done
}

install_chromium() {
  for name in "${CHROMIUM:-chromium}" chromium-browser google-chrome; do
    ! command -v "$name" >/dev/null || return 0
  done
  if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq && apt-get install -qq --no-install-recommends chromium >/dev/null
  else
    .venv/bin/playwright install chromium
  fi
}

install_firefox() {
  ! { command -v firefox-esr || command -v firefox; } >/dev/null || return 0
  if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq && apt-get install -qq --no-install-recommends firefox-esr >/dev/null
  else
    echo "The full tier needs Firefox. Put firefox on your PATH." >&2
    return 1
  fi
}

install_wine() {
  ! command -v wine >/dev/null || return 0
  if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq && apt-get install -qq --no-install-recommends wine wine64 >/dev/null
  else
    echo "The full tier needs Wine, to run Python for Windows. Put wine on your PATH." >&2
    return 1
  fi
}

# For tests/formats/codec/test_builds.py.
install_arm() {
  ! { command -v qemu-aarch64 && command -v aarch64-linux-gnu-gcc; } >/dev/null || return 0
  if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq && apt-get install -qq --no-install-recommends \
      qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross >/dev/null
  else
    echo "The full tier needs qemu-aarch64 and aarch64-linux-gnu-gcc. Put them on your PATH." >&2
    return 1
  fi
}

# For tests/test_windows.py.
install_python_for_windows() {
  local windows=$PWD/.venv/windows
  if ! command -v micromamba >/dev/null; then
    echo "The full tier needs micromamba, to get Python for Windows. Put it on your PATH." >&2
    return 1
  fi
  install_wine
  rm -rf "$windows"
  micromamba create --yes --quiet --prefix "$windows/python" --root-prefix "$windows/mamba" \
    --override-channels --channel conda-forge --platform win-64 "$(pinned python programs)"
  uv_install .venv --python-platform windows --python-version 3.11 \
    --target "$windows/python/Lib/site-packages" --requirements $locks/windows.txt
  rm -rf "$windows/mamba"
}

# A real S3 server, for tests/support/buckets.py.
install_seaweedfs() {
  rm -rf .venv/seaweedfs
  micromamba create --yes --quiet --prefix "$PWD/.venv/seaweedfs" --root-prefix "$PWD/.venv/mamba" \
    --override-channels --channel conda-forge "$(pinned seaweedfs programs)"
  rm -rf .venv/mamba
}

# Through pip, which can be told of a local CPU build.
install_torch_itself() {
  .venv/bin/pip install --quiet --no-compile --no-deps --constraint $locks/tests.txt torch
}

install_full() {
  local old judge gtar
  old=$(find_old_python)
  install_python_for_windows
  install_seaweedfs
  install_keras_gtar "$old" &
  judge=$!
  install_torch_itself
  install_project test-full
  .venv/bin/python -m trajstore install-gtar &
  gtar=$!
  install_lowest "$old"
  install_chromium
  install_firefox
  install_arm
  wait $judge
  wait $gtar
}
