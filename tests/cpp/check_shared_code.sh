#!/usr/bin/env bash
# Fails if a function that the linker may share between files holds an AVX instruction: that copy
# could be the one that a processor without AVX runs. Give it an unoptimised library, in which
# every inline function that is not forced inline has a copy.
set -euo pipefail
library=$1

# Every instruction of AVX and later starts with v, or with k if it works on masks.
objdump --disassemble --no-show-raw-insn "$library" | awk '
  FILENAME == ARGV[1] { shared["<" $NF ">:"] = 1; next }
  /^[0-9a-f]+ <.*>:$/ { name = $2; next }
  /^ +[0-9a-f]+:\t[vk]/ && !(name in seen) {
    seen[name] = 1
    if (name in shared) { print "AVX in shared code: " name; ++leaks } else ++private
  }
  END {
    print private + 0 " private and " leaks + 0 " shared functions use AVX"
    exit leaks || !private
  }' <(nm --extern-only --defined-only "$library") -
