# Counts each word, as Hadoop Streaming would.
#
# podfold run --mapper 'awk -f examples/awk/words.awk' --reducer 'awk -f examples/awk/sum.awk' \
#     -i examples/data/text -o out

{ for (i = 1; i <= NF; i++) print $i "\t1" }
