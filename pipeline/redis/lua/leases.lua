-- The leases of running rollouts. One lease covers all the attempts of a worker, so renewing it costs the same for one
-- session as for a thousand. This file has no transition of its own: see `renew` in sessions.lua.
--
-- Redis and a worker may come to disagree on what the worker holds, through a lost reply, an expiry or a failover. So
-- the worker sends a checksum of its attempts, and lists them only when Redis's differs. An attempt that it then leaves
-- out gets a lease of its own, in LEASES, which runs out.

local leases = {HOLDERS = 'rollstream:.holders'} -- sorted set: worker's name, by when its lease expires

-- A hash of each RUN:ROLLOUT that the worker's lease covers to its token. The field `.sum` is their checksum.
function leases.key(worker) return 'rollstream:.held:' .. worker end

-- A token is a random hex number, a dot, and the number of the start. This must match `_checksum` in clients.py.
function leases.checksum(token) return tonumber(string.sub(token, 1, 8), 16) + tonumber(string.match(token, '%d+$')) end

function leases.extend(worker, duration) call('ZADD', leases.HOLDERS, now + duration, worker) end

-- Puts an attempt under the lease of `a.worker`. Workers of earlier releases see only the leases in LEASES, so the
-- attempts of a run that they can serve have those.
function leases.add(a, run, rollout, token)
  local held = run .. ':' .. rollout
  if get(run, 'v') ~= VERSION then return call('ZADD', LEASES, now + a.lease, held) end
  call('ZREM', LEASES, held)
  call('HSET', leases.key(a.worker), held, token)
  call('HINCRBY', leases.key(a.worker), '.sum', string.format('%.0f', leases.checksum(token)))
end

function leases.remove(worker, run, rollout, token)
  local held = run .. ':' .. rollout
  call('ZREM', LEASES, held)
  if worker and call('HDEL', leases.key(worker), held) == 1 then
    call('HINCRBY', leases.key(worker), '.sum', string.format('%.0f', 0 - leases.checksum(token)))
  end
end

function leases.agrees(a) return (call('HGET', leases.key(a.worker), '.sum') or '0') == a.sum end

-- Makes the worker list its attempts at its next renewal, by spoiling the checksum. So it learns of a cancellation.
function leases.ask(worker)
  if call('EXISTS', leases.key(worker)) == 1 then call('HINCRBY', leases.key(worker), '.sum', 1) end
end

-- Gives each of the worker's attempts a lease of its own, which ends when the worker's would. Those in the set `except`
-- get none.
function leases.split(worker, except)
  local expiry = call('ZSCORE', leases.HOLDERS, worker) or now
  for held, token in pairs(as_table(call('HGETALL', leases.key(worker)))) do
    if held ~= '.sum' and not except[held .. ':' .. token] then call('ZADD', LEASES, expiry, held) end
  end
  call('DEL', leases.key(worker))
end

-- Returns some of the RUN:ROLLOUT whose lease has expired.
function leases.overdue()
  for _, worker in ipairs(call('ZRANGEBYSCORE', leases.HOLDERS, 0, now, 'LIMIT', 0, 8)) do
    leases.split(worker, {})
    call('ZREM', leases.HOLDERS, worker)
  end
  return call('ZRANGEBYSCORE', LEASES, 0, now, 'LIMIT', 0, 1000)
end
