# pages.py puts this before the commands of a page.
set -eEo pipefail
trap 'echo "Failed with status $?: $BASH_COMMAND" >&2' ERR
trap stop_server EXIT

stop_server() {
    if [ -n "$server_pid" ]; then
        kill "$server_pid"
        wait "$server_pid"
        server_pid=
    fi
}

# A reader would leave the server in one terminal and go on in another. With --check or --help, it just ends.
text-gen-launcher() {
    stop_server
    : > "$SERVER_LOG"
    "$(type -P text-gen-launcher)" "$@" >> "$SERVER_LOG" 2>&1 &
    server_pid=$!
    until grep -q 'Ready at' "$SERVER_LOG"; do
        if ! kill -0 "$server_pid" 2> /dev/null; then
            local ended=$server_pid
            server_pid=
            cat "$SERVER_LOG"
            wait "$ended"
            return
        fi
        sleep 0.1
    done
    cat "$SERVER_LOG"
}

