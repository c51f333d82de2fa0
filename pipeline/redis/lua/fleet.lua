-- Tracks which workers are alive, and expires the leases of running rollouts. There is no separate monitor: the
-- heartbeat of any worker, of any stage, does the expiring.
--
-- Other leases end elsewhere: a scorer's in `transitions.take_completed`, a sink's when its `holder` key expires, and a
-- feed reader's in `transitions.hold_feed`.

local function forget_worker(name)
  local description = call('HGET', WORKERS, name)
  local worker = description and cjson.decode(description)
  if worker and worker.queue then rq.unregister(worker) end
  call('HDEL', WORKERS, name)
  call('ZREM', ALIVE, name)
  call('DEL', taken_key(name))
end

-- Returns whether expiry is suspended. If no worker at all has sent a heartbeat for a while, the likely cause is a
-- Redis outage and not dead workers. A grace period then starts, which gives every worker time to renew its leases.
local function in_grace_period(duration)
  local heard = tonumber(call('HGET', FLEET, 'heard')) or now
  if now - heard > math.min(duration / 2, 2000) then
    call('HSET', FLEET, 'spared_until', now + math.max(1000, math.min(duration / 2, 5000)))
  end
  return now < (tonumber(call('HGET', FLEET, 'spared_until')) or 0)
end

-- Looks after the next few open runs, 16 a second over the fleet. It restores jobs that are missing from the RQ queue,
-- and lists runs that an earlier release has changed. Returns those of them whose version is unknown.
local function tend_runs()
  local count, unknown = math.ceil(16 / call('ZCARD', ALIVE)), {}
  for _, run in ipairs(index.some_open(call('HINCRBY', FLEET, 'tended', count) - count, count)) do
    local version = get(run, 'v')
    if not version then
      call('ZREM', OPEN, run)
    elseif KNOWN_VERSIONS[version] then
      restore_window(run)
      close_if_left(run)
      index.update(run, false)
    else
      unknown[#unknown + 1] = run
    end
  end
  return unknown
end

-- Records that a worker is alive, removes dead workers, and expires overdue leases. Every worker calls it about once a
-- second (WorkerClient.heartbeat). Returns some of the open runs whose version this worker does not know.
function transitions.heartbeat(a)
  proceed_when_full()
  call('HSET', WORKERS, a.worker.name, cjson.encode(a.worker))
  call('ZADD', ALIVE, now + a.lease, a.worker.name)
  if a.worker.queue then rq.register(a.worker, a.lease) end
  if not in_grace_period(a.lease) then
    for _, name in ipairs(call('ZRANGEBYSCORE', ALIVE, 0, now)) do forget_worker(name) end
    -- Leases expire here. `expire`, in sessions.lua, retries or fails the rollout. A lease whose run or attempt no
    -- longer exists is just deleted.
    for _, held in ipairs(leases.overdue()) do
      local run, rollout = string.match(held, '(.*):(.*)')
      if not get(run, 'v') or not note(run, rollout, 'token') then
        call('ZREM', LEASES, held)
        leave_pool(held)
      elseif KNOWN_VERSIONS[get(run, 'v')] then
        expire(run, rollout)
      end
    end
  end
  call('HSET', FLEET, 'heard', now)
  call('ZREMRANGEBYSCORE', index.CHANGED, '-inf', now - index.KEEP_CHANGED)
  return tend_runs()
end

-- Unregisters a worker that is shutting down (WorkerClient.leave).
function transitions.leave(a)
  proceed_when_full()
  forget_worker(a.name)
end

-- Returns how many rollouts wait for a stage (WorkerClient.backlog). Those of a run that is held back are left out,
-- since more workers would not start them.
function transitions.backlog(a)
  local waiting = 0
  for _, run in ipairs(open_runs(a.only)) do
    if a.stage == 'scorer' then
      waiting = waiting + number(run, 'completed')
    elseif a.stage == 'sink' then
      waiting = waiting + call('HLEN', key(run, 'unwritten'))
    elseif get(run, 'queue') == a.queue and room(run) > 0 then
      waiting = waiting + number(run, 'queued')
    end
  end
  return waiting
end

-- Returns each live worker's description as JSON (status.list_workers).
function transitions.list_workers()
  local workers = {}
  for i, name in ipairs(call('ZRANGEBYSCORE', ALIVE, now, '+inf')) do workers[i] = call('HGET', WORKERS, name) end
  return workers
end
