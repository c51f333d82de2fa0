-- Publishes the events of running attempts, and sets how often the fleet's workers send them.
--
-- A worker merges the text that arrives between two of its requests into one event for each attempt. So a longer gap
-- between requests makes fewer entries, and keeps the cost of streaming level however large the fleet is.

local events = {
  SHORTEST_GAP = 40, LONGEST_GAP = 2000, -- milliseconds
  BUDGET = 14000, -- attempts that publish in a second, over the fleet
  REQUEST_COST = 10, -- a request costs as much as this many attempts in it
}

-- Counts a request for that many attempts. Returns the milliseconds that its worker should wait before the next.
function events.gap_after(attempts)
  local since, cost, gap = unpack(call('HMGET', FLEET, 'gap_since', 'gap_cost', 'gap'))
  since, gap = tonumber(since) or now, tonumber(gap) or events.SHORTEST_GAP
  cost = (tonumber(cost) or 0) + events.REQUEST_COST + attempts
  -- Each worker must have had time to follow the last change, before its effect is judged.
  if math.abs(now - since) >= math.max(500, 2 * gap) then
    local excess = cost * 1000 / math.abs(now - since) / events.BUDGET
    gap = math.floor(math.max(events.SHORTEST_GAP, math.min(gap * excess, events.LONGEST_GAP)))
    since, cost = now, 0
  end
  call('HSET', FLEET, 'gap_since', since, 'gap_cost', cost, 'gap', gap)
  return gap
end

-- Appends the events of some attempts of one run, each given as {rollout, token, events}, and skips those that are
-- already appended. Returns, for each attempt, whether its token is current. If not, none of its events is appended.
function events.publish(run, attempts)
  local fields, current, new, numbers = {}, {}, {}, {}
  for i, attempt in ipairs(attempts) do
    local rollout = attempt[1]
    fields[3 * i - 2], fields[3 * i - 1], fields[3 * i] = rollout .. ':token', rollout .. ':attempt', rollout .. ':seq'
  end
  local found = call('HMGET', key(run, 'notes'), unpack(fields))
  for i, attempt in ipairs(attempts) do
    local rollout, is_held, last, before = attempt[1], found[3 * i - 2] == attempt[2], tonumber(found[3 * i]), #new
    current[i] = is_held
    for _, event in ipairs(attempt[3]) do
      event[4], event[5], event[6] = next_payload(), rollout, found[3 * i - 1]
      if is_held and tonumber(event[1]) > last then new[#new + 1] = event end
    end
    if #new > before then
      numbers[#numbers + 1] = fields[3 * i]
      numbers[#numbers + 1] = new[#new][1]
    end
  end
  if #new > 0 then
    append_events(run, new)
    call('HSET', key(run, 'notes'), unpack(numbers))
  end
  return current
end

-- Publishes one job's events. Returns whether its token is current.
local function publish(job) return events.publish(job.run, {{job.rollout, job.token, job.events}})[1] end

-- Publishes a worker's events (SessionClient.publish), and returns the gap before its next. Each of `a.batches` is a
-- run and its attempts. An attempt's fourth value, if it has one, is the policy version of its first call.
function transitions.publish_events(a)
  local count = 0
  for _, batch in ipairs(a.batches) do
    local run, attempts = batch[1], batch[2]
    local current = events.publish(run, attempts)
    count = count + #attempts
    for i, it in ipairs(attempts) do
      if it[4] and current[i] then note_sampled({run = run, rollout = it[1], version = it[4]}) end
    end
  end
  record_accounts(a)
  return events.gap_after(count)
end
