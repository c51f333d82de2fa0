#!/bin/sh
# Usage: pi.sh INSTALL_FOLDER. Starts Pi against $OPENAI_BASE_URL, with a fresh HOME.
# Pi keeps a compile cache under TMPDIR, which is fresh too. NODE_COMPILE_CACHE can name one that outlasts it.
set -eu
HOME=$(mktemp -d)
export HOME TMPDIR="$HOME" PATH="$1:$PATH" PI_ACP_PI_COMMAND="$1/node_modules/.bin/pi" PI_OFFLINE=1 PI_TELEMETRY=0
mkdir -p "$HOME/.pi/agent"
echo '{"defaultProvider": "bench", "defaultModel": "adder", "quietStartup": true}' > "$HOME/.pi/agent/settings.json"
printf '{"providers": {"bench": {"baseUrl": "%s", "apiKey": "%s", "api": "openai-completions", "models": [%s]}}}' \
    "$OPENAI_BASE_URL" "$OPENAI_API_KEY" '{"id": "adder"}' > "$HOME/.pi/agent/models.json"
exec "$1/node_modules/.bin/pi-acp"
