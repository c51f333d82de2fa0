-- The leases of running rollouts. One lease covers all the attempts of a worker, so renewing it costs the same for one
-- session as for a thousand. This file has no transition of its own: see `renew` in sessions.lua.
--
-- Redis and a worker may come to disagree on what the worker holds, through a lost reply, an expiry or a failover. So
-- the worker sends a checksum of its attempts, and lists them only when Redis's differs. An attempt that it then leaves
-- out gets a lease of its own, in LEASES, which runs out.

local leases = {HOLDERS = 'rollstream:.holders'} -- sorted set: worker's name, by when its lease expires

-- A hash of each RUN:ROLLOUT that the worker's lease covers to its token. Its field `.sum` is their checksum, and
-- `.shown` is when they expire in RQ's registry.
function leases.key(worker) return 'rollstream:.held:' .. worker end

-- A token is a random hex number, a dot, and the number of the start. This must match `_checksum` in clients.py.
function leases.checksum(token) return tonumber(string.sub(token, 1, 8), 16) + tonumber(string.match(token, '%d+$')) end

function leases.extend(worker, duration) call('ZADD', leases.HOLDERS, now + duration, worker) end

-- Puts an attempt under the lease of `a.worker`. Workers of earlier releases see only the leases in LEASES, so the
-- attempts of a run that they can serve have those.
function leases.add(a, run, rollout, token)
  local held, shown = run .. ':' .. rollout, tonumber(call('HGET', leases.key(a.worker), '.shown')) or 0
  rq.renew(run, rollout, token, math.max(shown, now + a.lease))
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

-- Keeps the worker's attempts in RQ's registry, so that `rq info` shows them for as long as the worker lives. RQ has an
-- expiry for each, so a worker with more attempts sets them further ahead, and less often.
function leases.show_in_rq(a)
  if (tonumber(call('HGET', leases.key(a.worker), '.shown')) or 0) > now + a.lease * 0.75 then return end
  local expiry = now + a.lease * math.max(1, math.ceil(call('HLEN', leases.key(a.worker)) / 64))
  for held, token in pairs(as_table(call('HGETALL', leases.key(a.worker)))) do
    local run, rollout = string.match(held, '(.*):(.*)')
    if run and get(run, 'uid') then rq.renew(run, rollout, token, expiry) end
  end
  call('HSET', leases.key(a.worker), '.shown', expiry)
end

-- Returns whether the worker's checksum, `a.sum`, is right. It leaves out the attempts of requests that are on their
-- way: those that it is ending, `a.ending`, and those that it is taking with the request `a.taking`.
function leases.agrees(a)
  local sum, changing = tonumber(call('HGET', leases.key(a.worker), '.sum')) or 0, a.ending
  local taken = a.taking and cjson.decode(call('GET', taken_key(a.worker)) or '{}')
  for _, job in ipairs(taken and taken.request == a.taking and taken.jobs or {}) do changing[#changing + 1] = job end
  for _, job in ipairs(changing) do
    local is_held = call('HGET', leases.key(a.worker), job[1] .. ':' .. job[2]) == job[3]
    sum = sum - (is_held and leases.checksum(job[3]) or 0)
  end
  return sum == tonumber(a.sum)
end

-- Makes the worker list its attempts at its next renewal, by spoiling the checksum. So it learns of a cancellation.
function leases.ask(worker)
  if call('EXISTS', leases.key(worker)) == 1 then call('HINCRBY', leases.key(worker), '.sum', 1) end
end

-- Takes attempts out of the worker's lease, and gives each one of its own, which ends when the worker's would. Those
-- for which `stays(RUN:ROLLOUT, token)` is true are left, and returned as a table of the same two.
function leases.split(worker, stays)
  local expiry, left, sum = call('ZSCORE', leases.HOLDERS, worker) or now, {}, 0
  for held, token in pairs(as_table(call('HGETALL', leases.key(worker)))) do
    local is_attempt = string.sub(held, 1, 1) ~= '.'
    if is_attempt and stays(held, token) then
      left[held], sum = token, sum + leases.checksum(token)
    elseif is_attempt then
      call('ZADD', LEASES, expiry, held)
      call('HDEL', leases.key(worker), held)
    end
  end
  call('HSET', leases.key(worker), '.sum', string.format('%.0f', sum))
  return left
end

-- Returns some of the RUN:ROLLOUT whose lease has expired.
function leases.overdue()
  for _, worker in ipairs(call('ZRANGEBYSCORE', leases.HOLDERS, 0, now, 'LIMIT', 0, 8)) do
    leases.split(worker, function() return false end)
    call('DEL', leases.key(worker))
    call('ZREM', leases.HOLDERS, worker)
  end
  return call('ZRANGEBYSCORE', LEASES, 0, now, 'LIMIT', 0, 1000)
end
