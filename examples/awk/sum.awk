# Sums each key's values. The input is sorted by key.

BEGIN { FS = OFS = "\t" }

# Appending "" forces a string comparison. Numerically, the keys 1 and 1.0 would be equal.
NR > 1 && $1 "" != key { print key, total; total = 0 }
{ key = $1 ""; total += $2 }
END { if (NR) print key, total }
