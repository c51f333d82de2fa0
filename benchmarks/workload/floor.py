"""The floor: the least work that a rollout needs. It starts the agent, sends the prompt and reads the reply.

It prints the number of correct answers.

Usage: floor.py TASKS.jsonl CONCURRENCY AGENT...
"""

import asyncio
import json
import sys
from pathlib import Path

_, TASKS, CONCURRENCY, *AGENT = sys.argv


async def is_solved(task):
    agent, said = await asyncio.create_subprocess_exec(*AGENT, stdin=-1, stdout=-1, limit=2**24), []

    async def request(method, params):
        agent.stdin.write(f"{json.dumps({'jsonrpc': '2.0', 'id': 0, 'method': method, 'params': params})}\n".encode())
        async for line in agent.stdout:
            if "result" in (message := json.loads(line)):
                return message["result"]
            if (update := message["params"]["update"])["sessionUpdate"] == "agent_message_chunk":
                said.append(update["content"]["text"])

    await request("initialize", {"protocolVersion": 1})
    session = await request("session/new", {"cwd": str(Path.cwd()), "mcpServers": []})
    prompt = [{"type": "text", "text": task["prompt"]}]
    await request("session/prompt", {"sessionId": session["sessionId"], "prompt": prompt})
    agent.stdin.close()
    await agent.wait()
    return "".join(said).endswith(f" {task['answer']}")


async def main():
    # Wait for children with pidfds rather than a thread each, as rollstream and Python 3.12+ do.
    if sys.version_info < (3, 12):
        asyncio.set_child_watcher(watcher := asyncio.PidfdChildWatcher())
        watcher.attach_loop(asyncio.get_running_loop())
    tasks = map(json.loads, Path(TASKS).read_text().splitlines())

    async def lane():
        return sum([await is_solved(task) for task in tasks])

    print(sum(await asyncio.gather(*(lane() for _ in range(int(CONCURRENCY))))))


asyncio.run(main())
