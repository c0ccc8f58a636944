#!/bin/sh
# Installs this clone into a new environment: install.sh FOLDER EXTRAS
set -eu
python3 -m venv "$1"
export PIP_NO_CACHE_DIR=1
case ",$2," in
*,cuda,*) "$1/bin/pip" install ".[$2]" ;; # sglang-kernel chooses the version of torch
*)
    "$1/bin/pip" install --constraint constraints.txt torch
    "$1/bin/pip" install --constraint constraints.txt ".[$2]"
    ;;
esac
# Without a compiler the install would succeed, and every worker would be slow.
ls "$1"/lib/python*/site-packages/pdserve/kernels/cpu/_portable*.so
