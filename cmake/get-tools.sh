#!/bin/sh
# Makes sure that CMake and a C++ compiler exist. As root on Debian it installs them; otherwise it says what to get.
set -eu

missing=
command -v cmake >/dev/null || missing="cmake"
command -v "${CXX:-c++}" >/dev/null || missing="$missing g++"
[ -n "$missing" ] || exit 0

if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
  echo "Laminate needs these, and cannot install them here: $missing" >&2
  exit 1
fi
echo "Laminate: installing $missing with apt-get"
apt-get update -qq
# shellcheck disable=SC2086  # a list of packages
DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $missing
