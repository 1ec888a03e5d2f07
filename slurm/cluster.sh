#!/bin/bash
# A private Slurm cluster on one machine: real slurmctld, slurmd and munge, with stand-in GPUs.
#
#   slurm/cluster.sh up                start it
#   eval "$(slurm/cluster.sh env)"     put its sbatch, srun, squeue... on PATH
#   slurm/cluster.sh exec COMMAND...   run a command on its login host
#   slurm/cluster.sh down              end it, and every job in it
#
# CLUSTER_DIR         where its state lives      (/tmp/torchx-prof-cluster-UID)
# CLUSTER_NODES       nodes n1, n2...            (2; each has 16 CPUs, 64000 MB and 4 GPUs)
# CLUSTER_ACCOUNTING  1 for slurmdbd and sacct   (0)
#
# It has its own network, process and mount namespaces, so nothing listens on the host.
set -euo pipefail

self=$(readlink -f "$0")
export CLUSTER_DIR=${CLUSTER_DIR:-/tmp/torchx-prof-cluster-$UID}
export CLUSTER_NODES=${CLUSTER_NODES:-2} CLUSTER_ACCOUNTING=${CLUSTER_ACCOUNTING:-0}
export SLURM_CONF=$CLUSTER_DIR/slurm.conf
state=$CLUSTER_DIR
system_path=/usr/sbin:/usr/bin:/sbin:/bin
clients=(sacct sacctmgr salloc sbatch scancel scontrol sinfo squeue srun)

fail() { echo "cluster.sh: $*" >&2; exit 1; }

eventually() {
  local deadline=$((SECONDS + 90))
  until "$@" &>/dev/null; do
    ((SECONDS < deadline)) || fail "still waiting for '$*'; see the logs in $state/log"
    sleep 0.1
  done
}

# The namespaces' first process, which takes all others with it when it ends.
init_pid() {
  # Only built-ins: every Slurm command comes through here.
  local pid words
  { read -r pid <"$state/init.pid" && mapfile -d '' words <"/proc/$pid/cmdline"; } 2>/dev/null || return 1
  [[ ${words[*]} == *"_init $state" ]] && echo "$pid"
}

check_programs() {
  local needed=(slurmctld slurmd sbatch munged ip unshare nsenter pgrep)
  local packages="slurmctld slurmd slurm-client munge iproute2 procps"
  if [ "$CLUSTER_ACCOUNTING" = 1 ]; then
    needed+=(slurmdbd mariadbd)
    packages+=" slurmdbd mariadb-server-core mariadb-client-core"
  fi
  for program in "${needed[@]}"; do
    PATH=$system_path command -v "$program" >/dev/null || fail "$program is missing: apt-get install $packages"
  done
}

write_configuration() {
  local user; user=$(id -un)
  rm -rf "$state"/{bin,gpus,log,run}
  mkdir -p "$state"/{bin,gpus,log,run/controller,run/database,run/tmp}
  (umask 077; head -c 256 /dev/urandom >"$state/run/munge.key")

  printf '127.0.0.1 localhost %s\n10.213.0.254 login\n' "$(hostname)" >"$state/hosts"
  for node in $(seq "$CLUSTER_NODES"); do echo "10.213.0.$node n$node"; done >>"$state/hosts"

  # Slurm hands out CUDA_VISIBLE_DEVICES only for character devices, so harmless ones stand in.
  local devices=(null zero full urandom)
  for gpu in "${!devices[@]}"; do ln -s "/dev/${devices[gpu]}" "$state/gpus/$gpu"; done
  echo "Name=gpu Flags=nvidia_gpu_env File=$state/gpus/[0-3]" >"$state/gres.conf"

  cat >"$SLURM_CONF" <<CONF
ClusterName=private
SlurmctldHost=login
SlurmUser=$user
SlurmdUser=$user
# A requeued job waits this long, and 120 s by default.
AuthInfo=socket=$state/run/munge.socket,cred_expire=5
StateSaveLocation=$state/run/controller
SlurmctldPidFile=$state/run/slurmctld.pid
SlurmctldLogFile=$state/log/slurmctld.log
SlurmdSpoolDir=$state/run/%n
SlurmdPidFile=$state/run/%n.pid
SlurmdLogFile=$state/log/%n.log
MailProg=/bin/true
MpiDefault=none
# Neither needs cgroups. This tracking signals every descendant of a task.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=500
SchedulerParameters=batch_sched_delay=0,bf_interval=1,sched_interval=2
GresTypes=gpu
# The nodes claim more than the machine has.
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=n[1-$CLUSTER_NODES] Port=[7001-$((7000 + CLUSTER_NODES))] CPUs=16 RealMemory=64000 Gres=gpu:4
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=gpu Nodes=ALL State=UP Default=YES
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
CONF
  # Newer versions want cgroups unless they are told otherwise, and older ones do not know the word.
  local version; version=$(PATH=$system_path slurmd -V | grep -o '[0-9]\+' | head -n 1)
  ((version < 24)) || echo CgroupPlugin=disabled >"$state/cgroup.conf"
  [ "$CLUSTER_ACCOUNTING" != 1 ] || write_accounting_configuration "$user"

  for client in "${clients[@]}"; do
    printf '#!/bin/bash\nCLUSTER_DIR=%q exec %q exec %q "$@"\n' \
      "$state" "$self" "$(PATH=$system_path command -v "$client")" >"$state/bin/$client"
    chmod +x "$state/bin/$client"
  done
}

write_accounting_configuration() {
  cat >>"$SLURM_CONF" <<CONF
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=login
AccountingStoragePass=$state/run/munge.socket
CONF
  (umask 077; cat >"$state/slurmdbd.conf") <<CONF
DbdHost=login
SlurmUser=$1
AuthInfo=socket=$state/run/munge.socket
PidFile=$state/run/slurmdbd.pid
LogFile=$state/log/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
CONF
}

nodes_are_idle() { [ "$(sinfo --noheader --partition=gpu --states=idle --format=%D)" = "$CLUSTER_NODES" ]; }

run_daemons() {
  PATH=$system_path
  hostname login
  mount --bind "$state/hosts" /etc/hosts
  ip link set lo up
  for host in $(seq "$CLUSTER_NODES") 254; do ip address add "10.213.0.$host/32" dev lo; done

  munged --foreground --force --socket="$state/run/munge.socket" --key-file="$state/run/munge.key" \
    --pid-file="$state/run/munge.pid" --seed-file="$state/run/munge.seed" &>"$state/log/munge.log" &
  eventually test -S "$state/run/munge.socket"

  if [ "$CLUSTER_ACCOUNTING" = 1 ]; then
    # Two servers that share a folder for temporary tables delete each other's, and can crash.
    mariadbd --no-defaults --skip-grant-tables --bind-address=127.0.0.1 --user="$(id -un)" \
      --datadir="$state/run/database" --socket="$state/run/database.socket" --tmpdir="$state/run/tmp" \
      --innodb-flush-log-at-trx-commit=0 --innodb-log-file-size=8M &>"$state/log/database.log" &
    eventually test -S "$state/run/database.socket"
    slurmdbd -D &>/dev/null &
    eventually sacctmgr list cluster
  fi

  slurmctld -D &>/dev/null &
  # Without root, jobs must not inherit the powers that the user namespace gave us.
  local plain=(); ((EUID == 0)) || plain=(setpriv --inh-caps=-all --ambient-caps=-all)
  for node in $(seq -f n%g "$CLUSTER_NODES"); do
    mkdir "$state/run/$node"
    unshare --uts sh -c 'hostname "$0"; exec "$@"' "$node" "${plain[@]}" slurmd -D -N "$node" &>/dev/null &
  done
  eventually nodes_are_idle
  touch "$state/run/ready"
  wait
}

up() {
  init_pid >/dev/null && return
  check_programs
  local as_user=(); ((EUID == 0)) || as_user=(--user --map-current-user --keep-caps)
  local unshare=(unshare "${as_user[@]}" --net --mount --uts --pid --fork --mount-proc --kill-child)
  "${unshare[@]}" true || fail "this machine allows no namespaces; run it as root, or enable user namespaces"
  [ ! -e "$state" ] || [ -e "$SLURM_CONF" ] || [ -z "$(ls -A "$state")" ] ||
    fail "$state holds other files; give an empty CLUSTER_DIR"
  write_configuration
  setsid "${unshare[@]}" "$self" _init "$state" </dev/null &>"$state/log/init.log" &
  eventually pgrep --parent $!
  pgrep --parent $! >"$state/init.pid"
  (eventually test -e "$state/run/ready") || { down; exit 1; }
}

down() {
  local pid
  pid=$(init_pid) || return 0
  kill -KILL "$pid"
  eventually test ! -e "/proc/$pid/ns/pid"
  rm -f "$state/init.pid"
}

enter() {
  if [ /etc/hosts -ef "$state/hosts" ]; then exec "$@"; fi
  local pid as_user=()
  pid=$(init_pid) || fail "the cluster is not running; start it with: $self up"
  ((EUID == 0)) || as_user=(--user --preserve-credentials)
  exec nsenter --target "$pid" "${as_user[@]}" --net --mount --uts --pid env --chdir="$PWD" "$@"
}

case ${1:-} in
  up) up ;;
  down) down ;;
  env) printf 'export SLURM_CONF=%q PATH=%q:"$PATH"\n' "$SLURM_CONF" "$state/bin" ;;
  exec) enter "${@:2}" ;;
  _init) run_daemons ;;
  *) sed -n '2,13s/^# \?//p' "$self" >&2; exit 2 ;;
esac
