#!/usr/bin/env bash
# The launchers' tests again, with the Python program. It needs the environment of `python/env --install`.
PATH=${GRADSYNC_VENV:-$SOURCE_DIR/build/python/venv}/bin:$PATH
python3 -I -c 'import gradsync' 2>/dev/null || { echo "skipped: run python/env --install first" && exit 77; }

export SUM=$SOURCE_DIR/tests/launchers/sum.py CASES=needs_
verdict=0
for launcher in mpirun slurm torchrun; do
    bash "$SOURCE_DIR/tests/launchers/test_$launcher.sh"
    status=$?
    ((status == 0 || verdict == 1)) || verdict=$((status == 77 ? 77 : 1))
done
exit "$verdict"
