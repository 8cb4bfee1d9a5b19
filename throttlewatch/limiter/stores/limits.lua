-- All of one request's policies, atomically and on the server's clock. The arithmetic is that of algorithms.py.
--
-- KEYS     a counter for each claim
-- ARGV[1]  'take', 'look', 'give' or 'renew'
-- ARGV[2]  the request's lease id; for 'renew', an id for each key follows from here, then the lease's length
-- ARGV[3]  for each claim, eight packed doubles (see TERMS); for a concurrency policy the period is the lease's length
-- ARGV[4]  for 'give', when the claims were taken
-- Reply    packed 64-bit integers: the time, then the wait, what remains and the reset time of each claim
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local action, lease = ARGV[1], ARGV[2]
local spread = unpack
local pack, unpack, ceil, floor, max, min = struct.pack, struct.unpack, math.ceil, math.floor, math.max, math.min
local TERMS = '<dddddddd' -- algorithm, enforced, limit, period, capacity, step, token_ticks, cost

local function ttl(microseconds)
  return ceil(microseconds / 1000) + 1000
end

-- Each algorithm returns wait, remaining and reset. It charges only for 'take', which follows a 'look' that had room.

local function fixed_window(action, key, state, limit, period, _, _, _, cost)
  local opened, used = now, 0
  if state then
    opened, used = unpack('<dd', state)
    if now - opened >= period then opened, used = now, 0 end
  end
  local reset = opened + period - now
  if action == 'look' then
    return used + cost > limit and reset or 0, max(0, limit - used), used > 0 and reset or 0
  elseif action == 'give' then
    if opened > tonumber(ARGV[4]) then return end
    cost = -cost
  end
  used = used + cost
  if used > 0 then redis.call('SET', key, pack('<dd', opened, used), 'PX', ttl(reset)) else redis.call('DEL', key) end
  return 0, limit - used, reset
end

-- The state is the total, then a time and a cost for each entry, oldest first.
local function sliding_window(action, key, state, limit, period, _, grain, _, cost)
  state = state or pack('<d', 0)
  local used, first, oldest = unpack('<d', state), 9, nil
  while first < #state do
    local at, count = unpack('<dd', state, first)
    if now - at < period then oldest = at break end
    used, first = used - count, first + 16
  end
  local function stamp(at) return grain > 0 and at + (grain - math.fmod(at, grain)) % grain or at end

  if action == 'look' then
    local wait, excess = 0, used + cost - limit
    if cost > limit then wait, excess = period, 0 end
    while excess > 0 do
      local at, count = unpack('<dd', state, first)
      wait, excess, first = at + period - now, excess - count, first + 16
    end
    return wait, max(0, limit - used), oldest and oldest + period - now or 0
  end

  local position, at, count = #state - 15, -1, 0
  if oldest then at, count = unpack('<dd', state, position) end
  local newest = at
  if action == 'give' then
    local taken_at = tonumber(ARGV[4])
    if not oldest or oldest > stamp(taken_at) or newest < taken_at then return end
    while position > first and unpack('<d', state, position - 16) >= taken_at do position = position - 16 end
    at, count = unpack('<dd', state, position)
    cost = -min(cost, count)
  elseif now > newest then
    position, at, count = #state + 1, stamp(now), 0
  end
  local entry = count + cost > 0 and pack('<dd', at, count + cost) or ''
  state = pack('<d', used + cost) .. state:sub(first, position - 1) .. entry .. state:sub(position + 16)
  redis.call('SET', key, state, 'PX', ttl(period + grain))
  return 0, limit - used - cost, (oldest or at) + period - now
end

-- The state is a time, the ticks owed then, and the ticks in a token then.
local function token_bucket(action, key, state, _, period, capacity, ticks_per_us, token_ticks, cost)
  local full, owed = capacity * token_ticks, 0
  if state then
    local at, owed_then, token_ticks_then = unpack('<ddd', state)
    if token_ticks_then ~= token_ticks then owed_then = floor(owed_then * token_ticks / token_ticks_then) end
    owed = max(0, min(owed_then, full) - max(0, now - at) * ticks_per_us)
  end
  local wait = 0
  if action == 'look' then
    wait = cost > capacity and period or max(0, ceil((owed + cost * token_ticks - full) / ticks_per_us))
  else
    owed = max(0, owed + (action == 'take' and cost or -cost) * token_ticks)
    redis.call('SET', key, pack('<ddd', now, owed, token_ticks), 'PX', ttl(owed / ticks_per_us))
  end
  local remaining = floor((full - owed) / token_ticks)
  return wait, remaining, owed > 0 and ceil(((remaining + 1) * token_ticks - (full - owed)) / ticks_per_us) or 0
end

-- The key is a sorted set of leases, scored by when they run out.
local function concurrency(action, key, _, limit, period)
  if action == 'give' then return redis.call('ZREM', key, lease) end
  if action == 'take' then
    redis.call('ZADD', key, now + period, lease)
    redis.call('PEXPIRE', key, ttl(period))
  else
    redis.call('ZREMRANGEBYSCORE', key, '-inf', now)
  end
  local remaining = max(0, limit - redis.call('ZCARD', key))
  return action == 'look' and remaining == 0 and 1000000 or 0, remaining, 0
end

if action == 'renew' then
  local period = tonumber(ARGV[#ARGV])
  for i, key in ipairs(KEYS) do
    redis.call('ZADD', key, 'XX', now + period, ARGV[i + 1])
    redis.call('PEXPIRE', key, ttl(period))
  end
  return ''
end

local algorithms = {fixed_window, sliding_window, token_bucket, concurrency}
local states = redis.call('MGET', spread(KEYS))
local function run(action, i)
  local algorithm, enforced, limit, period, capacity, step, token_ticks, cost = unpack(TERMS, ARGV[3], i * 64 - 63)
  return enforced, algorithms[algorithm](action, KEYS[i], states[i], limit, period, capacity, step, token_ticks, cost)
end

if action == 'give' then
  for i = 1, #KEYS do run('give', i) end
  return ''
end

local reply, room, admitted = {pack('<i8', now)}, {}, action == 'take'
for i = 1, #KEYS do
  local enforced, wait, remaining, reset = run('look', i)
  reply[i + 1], room[i] = pack('<i8i8i8', wait, remaining, reset), wait == 0
  if wait > 0 and enforced == 1 then admitted = false end
end
for i = 1, #KEYS do
  if admitted and room[i] then reply[i + 1] = pack('<i8i8i8', select(2, run('take', i))) end
end
return table.concat(reply)
