#!/usr/bin/env bash
# Usage: on_glibc_2_28.sh WHEEL FOLDER [arguments of check_install.py]
# Makes in FOLDER the oldest and barest system that the wheel is for, and checks the wheel there: glibc 2.28,
# g++ 8's libstdc++, Python 3.10, and no OpenMP. It changes root, so it must run as root.
set -euo pipefail
wheel=$1 system=$2
shift 2
create() { micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@"; }

create "$system/python" python=3.10 pip
"$system/python/bin/python" -m pip install --quiet "$wheel"
rm -f "$system"/python/lib/lib{gomp,gcc_s,stdc++}.so*
create "$system/gcc" --no-deps sysroot_linux-64=2.28 libstdcxx-ng=8.5 libgcc-ng=8.5
mkdir "$system/lib64"
cp --dereference "$system"/gcc/*/sysroot/lib64/{ld-linux-x86-64,libc,libdl,libm,libpthread,librt,libutil}.so.? \
  "$system"/gcc/lib/lib{gcc_s,stdc++}.so.? "$system/python/lib/libz.so.1" "$system/lib64"
cp "$(dirname "$0")/check_install.py" "$system"
chroot "$system" /python/bin/python -c 'import os; assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"'
chroot "$system" /python/bin/python /check_install.py "$@"
