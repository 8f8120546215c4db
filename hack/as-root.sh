#!/bin/sh
# Runs a program as root, with the caller's PATH, CI and PICKET_* variables.
# make builds as the ordinary user, and runs only the results through this.
set -eu
[ "$(id -u)" != 0 ] || exec "$@"
for name in PATH CI $(env | sed -n 's/^\(PICKET_[A-Z0-9_]*\)=.*/\1/p'); do
	set -- "$name=$(printenv "$name" || true)" "$@"
done
exec sudo env "$@"
