"""The floor: the least work that a rollout needs. It starts the agent, sends each prompt and reads the reply.

It prints the number of correct answers, and the number of words of filler in the replies.

Usage: floor.py TASKS.jsonl CONCURRENCY AGENT...
"""

import asyncio
import json
import sys
from pathlib import Path

_, TASKS, CONCURRENCY, *AGENT = sys.argv


async def solve(task):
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
    for text in [task["prompt"], *task.get("followups", [])]:
        await request("session/prompt", {"sessionId": session["sessionId"], "prompt": [{"type": "text", "text": text}]})
    agent.stdin.close()
    await agent.wait()
    return (replies := "".join(said)).endswith(f" {task['answer']}"), replies.count("word ")


async def main():
    # Wait for children with pidfds rather than a thread each, as rollstream and Python 3.12+ do.
    if sys.version_info < (3, 12):
        asyncio.set_child_watcher(watcher := asyncio.PidfdChildWatcher())
        watcher.attach_loop(asyncio.get_running_loop())
    tasks = map(json.loads, Path(TASKS).read_text().splitlines())

    async def lane():
        return [await solve(task) for task in tasks]

    lanes = await asyncio.gather(*(lane() for _ in range(int(CONCURRENCY))))
    print(*map(sum, zip(*(result for results in lanes for result in results), strict=True)))


asyncio.run(main())
