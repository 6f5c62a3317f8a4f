# Usage: precompile.sh FOLDER COMPILER [FLAG...]
# Precompiles <bits/stdc++.h> with and without optimisation. GCC takes the copy that fits its flags, and
# otherwise reads the real header.
set -e
folder=$1/bits
shift
mkdir -p "$folder/stdc++.h.gch"
echo '#include_next <bits/stdc++.h>' >"$folder/stdc++.h"
echo '#include <bits/stdc++.h>' >/tmp/all.h
for level in O2 O0; do
    "$@" "-$level" -x c++-header -o "$folder/stdc++.h.gch/$level" /tmp/all.h
done
