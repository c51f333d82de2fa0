"""A Harbor task for each feature of the format. Its solution scores 1 only if the feature works."""

from .images import BASE


def script(text):
    return f"#!/bin/sh\n{text}\n"


def judged(*conditions):
    """A test.sh that gives 1 if all the conditions hold, and otherwise names those that do not."""
    checks = "".join(f"({it}) || {{ echo failed: {number}; right=0; }}\n" for number, it in enumerate(conditions))
    return script(f"right=1\n{checks}echo $right > /logs/verifier/reward.txt")


def feature(settings, solution=None, *conditions, **files):
    given = {"task.toml": settings, "environment/Dockerfile": f"FROM {BASE}\nWORKDIR /app\n"}
    if solution:
        given |= {
            "instruction.md": "Do it.",
            "solution/solve.sh": script(solution),
            "tests/test.sh": judged(*conditions),
        }
    return given | files


def step(name, solution, *conditions):
    files = {"instruction.md": f"Do {name}.", "solution/solve.sh": script(solution)}
    files |= {"tests/test.sh": judged(*conditions)} if conditions else {}
    return {f"steps/{name}/{path}": text for path, text in files.items()}


def write(project, tasks, folder="tasks"):
    for name, files in tasks.items():
        for path, text in files.items():
            project.write(f"{folder}/{name}/{path}", text).chmod(0o755 if path.endswith(".sh") else 0o644)


ON_ANY_RUNTIME = {
    "separate-verifier": feature(
        """
        artifacts = ["/app/one.txt", { source = "/app/out", exclude = ["*.tmp"] }, "/app/never", "/tmp/collected"]
        [verifier]
        environment_mode = "separate"
        collect = [{ command = "exit 1" }, { command = "cat /app/private > /tmp/collected" }]
        """,
        "mkdir -p out/deep; for it in one.txt private out/deep/b out/c.tmp /logs/artifacts/d; do echo x > $it; done\n"
        "ln -s /tests/expected /logs/artifacts/cheat; ln -s deep/b out/link",
        "cmp /app/one.txt /tests/expected && cmp /app/out/link /tests/expected && cmp /tmp/collected /tests/expected",
        "[ -e /logs/artifacts/d -a ! -e /app/private -a ! -e /app/out/c.tmp -a ! -L /logs/artifacts/cheat ]",
        '[ ! -e /app/out/stale -a "$PWD" = /checks ]',
        **{
            "tests/expected": "x\n",
            "tests/Dockerfile": f"FROM {BASE}\nWORKDIR /checks\nCOPY . /tests/\nCOPY expected /app/out/stale\n",
        },
    ),
    "verifier-like-the-agent": feature(
        "artifacts = ['/app/answer']\nverifier.environment = { env = { WHERE = 'apart' } }",
        "echo 7 > answer; touch other",
        'grep -x 7 /app/answer && [ ! -e /app/other -a "$WHERE" = apart ]',
    ),
    "steps": feature(
        """
        verifier.env = { FIRST = "task", SECOND = "task" }
        [[steps]]
        name = "one"
        min_reward = 1
        [[steps]]
        name = "two"
        verifier.env = { SECOND = "step" }
        healthcheck = { command = "test -e /app/prepared" }
        """,
        **step("one", "echo 1 > first"),
        **step(
            "two",
            "[ -e /tests/shared -o -e /logs/verifier/reward.txt ] || cat prepared given > second",
            '[ "$(cat second | xargs) $FIRST $SECOND" = "1 2 task step" -a -e /tests/shared ]',
        ),
        **{
            "tests/test.sh": judged("grep -x 1 first"),
            "tests/shared": "",
            "steps/two/workdir/given": "2\n",
            "steps/two/workdir/setup.sh": script("cp first prepared"),
        },
    ),
    "last-step-counts": feature(
        """
        multi_step_reward_strategy = "final"
        [[steps]]
        name = "unsolvable"
        [[steps]]
        name = "apart"
        artifacts = ["/app/kept"]
        verifier.environment_mode = "separate"
        """,
        **step("unsolvable", "touch left", "false"),
        **step("apart", "cp left kept", "[ -e /app/kept -a ! -e /app/left ]"),
    ),
    "harborignore": feature(
        "",
        "[ -e /solution/notes.md ] || touch done",
        '[ -e done -a "$(cd /tests; find . -type f | sort | xargs)" = "./data/kept.log ./test.sh" ]',
        **{
            "solution/.harborignore": "*.md\n",
            "solution/notes.md": "",
            "tests/.harborignore": "*.log\ncache/\n",
            "tests/data/.harborignore": "!kept.log\n",
            **dict.fromkeys(("tests/a.log", "tests/cache/b", "tests/data/kept.log", "tests/data/other.log"), ""),
        },
    ),
    "skills-and-tools": feature(
        """
        [environment]
        skills_dir = "/skills"
        mcp_servers = [{ name = "echo", transport = "stdio", command = "cat" }]
        """,
        "tail -n 1 /skills/greet/SKILL.md > greeting",
        "grep -x ahoy greeting",
        **{
            "environment/Dockerfile": f"FROM {BASE}\nWORKDIR /app\nCOPY skills /skills\n",
            "environment/skills/greet/SKILL.md": "---\nname: greet\ndescription: How to greet.\n---\nahoy\n",
        },
    ),
}

SERVICES = """
x-healthy: &healthy
  healthcheck: { test: [CMD, test, -e, /www/ready], interval: 200ms, retries: 100 }
services:
  main:
    depends_on: { store: { condition: service_healthy } }
    environment: ["PRICE=$$5 ${UNSET:-each}"]
    volumes: ["shared:/shared", "./given:/given"]
  store:
    <<: *healthy
    container_name: old-name
    build: { context: ./store, args: { WORD: stocked } }
    volumes: ["shared:/inbox"]
volumes:
  shared:
"""
STORE = f"""FROM {BASE}
ARG WORD
RUN mkdir -p /tmp /www && echo $WORD > /www/word
CMD sleep 0.5; touch /www/ready; exec httpd -f -p 8000 -h /www
"""
OLDER_COMPOSE = """
services:
  main:
    build: { context: "${CONTEXT_DIR}" }
    image: ${MAIN_IMAGE_NAME}
    command: [sh, -c, "touch /tmp/commanded; sleep 3600"]
    volumes:
      - ${HOST_VERIFIER_LOGS_PATH}:${ENV_VERIFIER_LOGS_PATH}
    deploy:
      resources:
        limits: { cpus: "${CPUS}", memory: "${MEMORY}" }
"""
WITH_COMPOSE = {
    "services": feature(
        """
        artifacts = ["/app/word", { source = "/tmp/seen", service = "store" }]
        [verifier]
        environment_mode = "separate"
        collect = [{ command = "mkdir /tmp/seen; cp /inbox/* /tmp/seen", service = "store" }]
        """,
        "wget -qO- http://store:8000/word http://old-name:8000/word > word\n"
        'cat /given/note > /shared/order && echo "$PRICE" >> /shared/order; echo more >> /given/note',
        "[ \"$(cat /app/word /tmp/seen/order | xargs)\" = 'stocked stocked noted $5 each' ]",
        **{
            "environment/docker-compose.yaml": SERVICES,
            "environment/store/Dockerfile": STORE,
            "environment/given/note": "noted\n",
            "tests/Dockerfile": f"FROM {BASE}\nCOPY test.sh /tests/\n",
        },
    ),
    "older-compose": feature(
        "environment = { cpus = 1, memory_mb = 256 }",
        "touch done",
        "[ -e done -a -e /tmp/commanded ]",
        "cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes | grep -x 268435456",
        **{"environment/docker-compose.yaml": OLDER_COMPOSE},
    ),
}


def with_networks(url):
    """Tasks whose network changes. The URL must answer to a container that has the public network."""
    reaches = f"timeout 1 wget -qO- {url}"
    store = {"environment/docker-compose.yaml": SERVICES, "environment/store/Dockerfile": STORE}
    offline_agent = f"environment.healthcheck = {{ command = '{reaches}' }}\nagent.network_mode = 'no-network'"
    return {
        "offline-agent": feature(offline_agent, f"{reaches} || touch done", "[ -e done ]", reaches),
        "online-agent": feature(
            f"environment = {{ network_mode = 'no-network', healthcheck = {{ command = '! {reaches}' }} }}\n"
            "agent.network_mode = 'public'",
            f"{reaches} && touch done",
            "[ -e done ]",
            f"! {reaches}",
        ),
        "offline-agent-with-services": feature(
            offline_agent, f"{reaches} || wget -q http://store:8000/word", "[ -e word ]", reaches, **store
        ),
    }


def with_an_allowlist(port):
    """A server must answer on that port at 127.0.0.2 and 127.0.0.3."""
    allowed, other = (f"busybox wget -qO- http://127.0.0.{it}:{port}/" for it in (2, 3))
    settings = (
        "environment.network_mode = 'no-network'\nagent = { network_mode = 'allowlist', allowed_hosts = ['127.0.0.2'] }"
    )
    solution = f"echo $http_proxy > proxy; {allowed} && ! {other} && ! http_proxy= {allowed} && touch done"
    return {"allowlist": feature(settings, solution, "[ -e done ]", f"! http_proxy=$(cat proxy) {allowed}")}
