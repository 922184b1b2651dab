t() { echo "=== $*"; s=$SECONDS; timeout -k 3 45 "$@" 2>&1 | grep -v '^note\|why:\|testing which\|^frame'; echo "rc ${PIPESTATUS[0]} $((SECONDS-s))s"; }
R="muster run --no-preflight"
t $R --hosts closed,n2 t.py 0
t $R --hosts n1,nosuch t.py 0
t $R --hosts n1,n1 --dry-run t.py 0
t $R --hosts n1,n2 --master-addr localhost --dry-run t.py 0
t $R --hosts n1,root@n1 --dry-run t.py 0
t $R --hosts n1,n2 --exec sh -c 'exit 255'
t $R --hosts n1,n2 --exec sh -c 'env | grep "^MASTER\|RANK\|WORLD\|^PET_\|SECRET" | xargs'
printf 'n1\nn1\nn2\nn2\n' > hf; t $R --hostfile hf --dry-run t.py 0
printf 'n1 slots=2\nn2\n' > hf; t $R --hostfile hf --dry-run t.py 0
t env MUSTER_SSH='ssh "' $R --hosts n1,n2 t.py 0
t env MUSTER_SSH=' ' $R --hosts n1,n2 t.py 0
