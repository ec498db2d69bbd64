#!/bin/sh
# Installs or upgrades edge-agent from the bundle that holds this file. It uses no network.
set -eu
PATH=$PATH:/usr/sbin:/sbin

usage() {
    cat <<'TEXT'
usage: sudo sh install.sh [--radio INTERFACE]... [--operator USER]...
       sh install.sh --venv DIR

  --radio INTERFACE  Stop all traffic out of this interface during silence,
                     and from boot until the daemon lifts it.
  --operator USER    Let this user run edge-agent with no password.
  --venv DIR         Only put the program in this new folder: no service.
  --python PROGRAM   The Python to use, if the right one is not on PATH.
TEXT
}

refuse() {
    echo "install.sh: $*" >&2
    exit 2
}

read_options() {
    radios='' operators='' venv='' python=''
    while [ $# -gt 0 ]; do
        case $1 in
        -h | --help) usage && exit ;;
        --radio) radios="$radios ${2-}" ;;
        --operator) operators="$operators ${2-}" ;;
        --venv) venv=${2-} ;;
        --python) python=${2-} ;;
        *) refuse "unknown option $1; try --help" ;;
        esac
        case ${2-} in '' | -*) refuse "$1 needs a value" ;; esac
        shift 2
    done
}

check_bundle() {
    damage=$(cd "$bundle" && sha256sum --quiet --strict --check SHA256SUMS 2>&1) ||
        refuse "the bundle is damaged; copy it again. $(echo "$damage" | head -n 1)"
    read -r arch version <"$bundle/TARGET"
    [ "$arch" = "$(uname -m)" ] || refuse "this bundle is for $arch, and this machine is $(uname -m)"
    python=${python:-$(command -v "python$version" || echo python3)}
    found=$("$python" -Ic 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null) || true
    [ "$found" = "$version" ] ||
        refuse "this bundle is for Python $version, and $python is ${found:-missing}"
}

check_machine() {
    [ "$(id -u)" = 0 ] || refuse "run this with sudo, or give --venv DIR"
    for tool in systemctl systemd-sysusers systemd-tmpfiles setpriv ${operators:+sudo usermod} \
        ${radios:+nft flock}; do
        command -v "$tool" >/dev/null || refuse "$tool is not installed"
    done
    for operator in $operators; do
        id "$operator" >/dev/null 2>&1 || refuse "there is no user $operator"
    done
    for radio in $radios; do
        case $radio in
        *[!A-Za-z0-9_.-]* | ????????????????*) refuse "'$radio' is not an interface name" ;;
        esac
        [ -e "/sys/class/net/$radio" ] ||
            echo "warning: there is no interface $radio now; check the name with 'ip link'." >&2
    done
    case $("$python" -Ic 'import sys; print(sys.base_prefix)') in
    /home/* | /root/*) refuse "the service cannot use a Python in a home folder; give --python" ;;
    esac
}

# The bundle brings its own pip, since Debian's Python comes without one.
make_venv() {
    trap 'rm -rf "$venv"' EXIT
    trap 'exit 1' HUP INT TERM
    echo "Installing in $venv"
    "$python" -Im venv --without-pip "$venv"
    PIP_CONFIG_FILE=/dev/null "$venv/bin/python" -I "$(find "$bundle/wheels" -name 'pip-*.whl')/pip" \
        --isolated install --quiet --no-cache-dir --no-index --require-hashes \
        --only-binary :all: --find-links "$bundle/wheels" --requirement "$bundle/requirements.txt"
    "$venv/bin/edge-agent" --version
    trap - EXIT
}

put() {
    install -D -m "$1" "$bundle/$2" "$3"
}

install_service() {
    put 644 configs/edge-agent.sysusers /etc/sysusers.d/edge-agent.conf
    put 644 configs/edge-agent.tmpfiles /etc/tmpfiles.d/edge-agent.conf
    systemd-sysusers edge-agent.conf
    systemd-tmpfiles --create edge-agent.conf
    put 644 configs/edge-agent.service /etc/systemd/system/edge-agent.service
    systemctl --quiet enable edge-agent.service
}

install_for_operators() {
    put 755 edge-agent /usr/local/bin/edge-agent
    put 440 configs/edge-agent.sudoers /etc/sudoers.d/edge-agent
    put 644 configs/edge-agent-stick.rules /etc/udev/rules.d/90-edge-agent-stick.rules
    for operator in $operators; do
        usermod --append --groups edge-agent "$operator"
    done
    completions=/usr/local/share/bash-completion/completions
    mkdir -p $completions
    _EDGE_AGENT_COMPLETE=source_bash "$venv/bin/edge-agent" >$completions/edge-agent
}

install_firewall() {
    put 755 configs/edge-agent-firewall /usr/local/bin/edge-agent-firewall
    put 644 configs/edge-agent-silent.nft /etc/edge-agent/edge-agent-silent.nft
    # shellcheck disable=SC2086
    [ -z "$radios" ] || printf '%s\n' $radios >/etc/edge-agent/radios
    put 644 configs/edge-agent-firewall.rules /etc/udev/rules.d/90-edge-agent-firewall.rules
    for unit in firewall.service emcon.socket emcon@.service; do
        put 644 configs/edge-agent-$unit /etc/systemd/system/edge-agent-$unit
    done
    systemctl --quiet enable edge-agent-firewall.service

    if grep -qs edge-agent-firewall $home/settings.toml; then
        return
    elif grep -qis emcon $home/settings.toml; then
        echo "warning: the radio stays silent until your emcon.command runs edge-agent-firewall." >&2
    else
        # Not `config set`, since there may be no node yet.
        printf '\n[emcon]\ncommand = "/usr/local/bin/edge-agent-firewall"\n' |
            setpriv --reuid=edge-agent --regid=edge-agent --clear-groups \
                sh -c "umask 077; cat >>$home/settings.toml"
    fi
}

start() {
    systemctl daemon-reload
    if [ -S /run/udev/control ]; then
        udevadm control --reload
    fi
    if [ -e /etc/edge-agent/radios ]; then
        systemctl start edge-agent-emcon.socket edge-agent-firewall.service
        /usr/local/bin/edge-agent-firewall apply
    fi
    systemctl restart edge-agent.service
}

bundle=$(dirname -- "$(realpath -- "$0")")
home=/var/lib/edge-agent
releases=/opt/edge-agent
umask 022
read_options "$@"

if [ -n "$venv" ]; then
    [ -z "$radios$operators" ] || refuse "--venv installs no service, so it takes no --radio or --operator"
    [ ! -e "$venv" ] || refuse "$venv exists already; name a new folder"
    check_bundle
    make_venv
    echo "Try it: $venv/bin/edge-agent demo"
    exit
fi

check_bundle
check_machine
# The old release runs until the new one is whole and on disk.
mkdir -p $releases
venv=$(mktemp -d $releases/release-XXXXXX)
chmod 755 "$venv"
make_venv
sync -f "$venv"
ln -sfn "$venv" $releases/next
mv -T $releases/next $releases/current

install_service
install_for_operators
if [ -n "$radios" ] || [ -e /etc/edge-agent/radios ]; then
    install_firewall
fi
# A disk image that is being prepared has no running systemd.
if [ -d /run/systemd/system ]; then
    start
fi
find $releases -maxdepth 1 -name 'release-*' ! -path "$venv" -exec rm -rf {} +
sync -f /etc

if [ -e $home/identity.key ]; then
    echo "Done. The node in $home is kept. Next: edge-agent status"
else
    echo "Done. Next: edge-agent init --name NAME --out /media/stick/NAME.request"
    echo "After 'join' or 'hub init': sudo systemctl start edge-agent"
fi
[ -z "$operators" ] || echo "Operators must log in again."
