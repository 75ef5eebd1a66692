#!/bin/sh
# Usage: require_program.sh PACKAGE PROGRAM...
# Succeeds if any PROGRAM is on PATH. Otherwise root installs PACKAGE with apt, and other users get the command.
package=$1
shift
for program in "$@"; do
  command -v "$program" >/dev/null && exit 0
done

if command -v apt-get >/dev/null; then
  install="apt-get update -qq && apt-get install -y -qq $package"
  if [ "$(id -u)" = 0 ]; then
    echo "Installing $package"
    DEBIAN_FRONTEND=noninteractive sh -c "$install" >/dev/null
    exit
  fi
  install="sudo sh -c '$install'"
elif [ "$(uname)" = Darwin ]; then
  [ "$package" = g++ ] && install="xcode-select --install" || install="brew install --cask $package"
elif command -v pacman >/dev/null; then
  install="sudo pacman -S $(echo "$package" | sed 's/g++/gcc/')"
else
  install="sudo dnf install $(echo "$package" | sed 's/g++/gcc-c++/')"
fi
echo "$package is not installed. Install it with: $install" >&2
exit 1
