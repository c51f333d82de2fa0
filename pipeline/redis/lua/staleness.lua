-- Stops the rollouts of a fed run that every feed would skip as stale, since versions only rise. This file has no
-- transition of its own: workers report versions with their events, and feeds report their bounds when they read.

-- Returns the oldest version that some feed still takes, or nil if one takes any. Also returns whether all of them read
-- whole groups.
local function oldest_fresh_version(run)
  local oldest, by_group = nil, true
  for name in pairs(feed_groups(run)) do
    local most = tonumber(get(run, feed_field(name, 'max_staleness')))
    local current = tonumber(get(run, feed_field(name, 'version')) or get(run, 'policy_version'))
    if not most or not current then return end
    -- A trainer that has given the server its weights will not read with an older version.
    current = math.max(current, tonumber(get(run, 'served_version')) or current)
    oldest = math.min(oldest or math.huge, current - most)
    by_group = by_group and get(run, feed_field(name, 'mode')) ~= 'traces'
  end
  return oldest, by_group
end

local function stop_stale(run)
  if call('EXISTS', key(run, 'sampled')) == 0 then return end
  local oldest, by_group = oldest_fresh_version(run)
  if not oldest then return end
  for _, rollout in ipairs(call('ZRANGEBYSCORE', key(run, 'sampled'), '-inf', string.format('(%.0f', oldest))) do
    call('ZREM', key(run, 'sampled'), rollout)
    if by_group then cancel_group(run, group_of(rollout)) else cancel_rollout(run, rollout) end
  end
end

-- Notes the version of the attempt's first call. A client that awaits a rollout judges its staleness for itself.
local function note_sampled(job)
  if job.version and get(job.run, 'fed') and not note(job.run, group_of(job.rollout), 'client') then
    call('ZADD', key(job.run, 'sampled'), job.version, job.rollout)
  end
end

-- The tokens of an attempt that gives no result make nothing stale.
local function forget_sampled(run, rollout)
  if get(run, 'fed') then call('ZREM', key(run, 'sampled'), rollout) end
end
