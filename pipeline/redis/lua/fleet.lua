-- Who is alive, and the recovery of what the dead held. Workers of every stage take part.

local function forget_worker(name)
  local description = call('HGET', WORKERS, name)
  local worker = description and cjson.decode(description)
  if worker and worker.queue then rq.unregister(worker) end
  call('HDEL', WORKERS, name)
  call('ZREM', ALIVE, name)
  call('DEL', taken_key(name))
end

-- When no worker at all has been heard for a while, it was Redis that was away: everyone gets time to renew.
local function leases_are_spared(duration)
  local heard = tonumber(call('HGET', FLEET, 'heard')) or now
  if now - heard > math.min(duration / 2, 2000) then
    call('HSET', FLEET, 'spared_until', now + math.max(1000, math.min(duration / 2, 5000)))
  end
  return now < (tonumber(call('HGET', FLEET, 'spared_until')) or 0)
end

-- Returns the open runs of a version that this worker does not know.
function transitions.heartbeat(a)
  proceed_when_full()
  call('HSET', WORKERS, a.worker.name, cjson.encode(a.worker))
  call('ZADD', ALIVE, now + a.lease, a.worker.name)
  if a.worker.queue then rq.register(a.worker, a.lease) end
  if not leases_are_spared(a.lease) then
    for _, name in ipairs(call('ZRANGEBYSCORE', ALIVE, 0, now)) do forget_worker(name) end
    for _, held in ipairs(call('ZRANGEBYSCORE', LEASES, 0, now, 'LIMIT', 0, 1000)) do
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
  local unknown = {}
  for _, run in ipairs(call('ZRANGE', OPEN, 0, -1)) do
    local version = get(run, 'v')
    if not version then
      call('ZREM', OPEN, run)
    elseif KNOWN_VERSIONS[version] then
      restore_window(run)
    else
      unknown[#unknown + 1] = run
    end
  end
  return unknown
end

function transitions.leave(a)
  proceed_when_full()
  forget_worker(a.name)
end

function transitions.list_workers()
  local workers = {}
  for i, name in ipairs(call('ZRANGEBYSCORE', ALIVE, now, '+inf')) do workers[i] = call('HGET', WORKERS, name) end
  return workers
end
