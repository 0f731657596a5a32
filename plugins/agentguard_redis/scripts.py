"""Lua scripts, which Redis runs atomically. All times are the server's.

A run is a hash (token, owner, expires, finished, updated_at, length, label) and a list of records. One sorted set
names all runs, scored by when they finished, or by infinity.
"""

_NOW = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local function exact(number) return string.format('%.6f', number) end
"""

# A full server refuses a script only at its first write, and never refuses a removal. Starting with one lets runs
# that exist still be held, and so be deleted.
_EVEN_IF_FULL = "redis.call('HDEL', KEYS[1], '')\n"

# KEYS: hash, list, index. ARGV: run id, token, then the script's own.
_HELD = "if redis.call('HGET', KEYS[1], 'token') ~= ARGV[2] then return 0 end\n" + _EVEN_IF_FULL

ACQUIRE = (
    _NOW
    + """
local run = redis.call('HMGET', KEYS[1], 'token', 'owner', 'expires', 'length')
if run[1] and run[1] ~= ARGV[2] and tonumber(run[3]) > now and run[2] ~= ARGV[5] then return run[2] end
local length = run[4]
if length then
"""
    + _EVEN_IF_FULL
    + """
else
    -- A run that is listed but has no hash was evicted. No list is this long, so reading it fails.
    length = redis.call('ZSCORE', KEYS[3], ARGV[1]) and -1 or 0
end
redis.call('HSET', KEYS[1], 'token', ARGV[2], 'owner', ARGV[3], 'expires', exact(now + ARGV[4]),
           'finished', 0, 'updated_at', exact(now), 'length', length)
redis.call('HDEL', KEYS[1], 'label')
redis.call('ZADD', KEYS[3], 'inf', ARGV[1])
return 1
"""
)

RENEW = _NOW + _HELD + "redis.call('HSET', KEYS[1], 'expires', exact(now + ARGV[3])) return 1"

RELEASE = (
    _NOW
    + _HELD
    + """
redis.call('HDEL', KEYS[1], 'token', 'owner', 'expires')
redis.call('HSET', KEYS[1], 'finished', ARGV[3], 'updated_at', exact(now))
redis.call('ZADD', KEYS[3], ARGV[3] == '1' and exact(now) or 'inf', ARGV[1])
return 1
"""
)

CLEAR = _HELD + "redis.call('UNLINK', KEYS[2]) redis.call('HSET', KEYS[1], 'length', 0) return 1"

DELETE = _HELD + "redis.call('UNLINK', KEYS[1], KEYS[2]) redis.call('ZREM', KEYS[3], ARGV[1]) return 1"

# A script, because a full server refuses even a transaction that only reads.
READ = """
local length, listed = redis.call('HGET', KEYS[1], 'length'), redis.call('ZSCORE', KEYS[3], ARGV[1])
return {length, listed, redis.call('LRANGE', KEYS[2], 0, -1)}
"""

WRITTEN, VOID, MISPLACED = range(3)

# KEYS: a hash and a list for each write. ARGV: for each write its token, position and count, then its records.
APPEND = f"""
local answers, at = {{}}, 1
for key = 1, #KEYS, 2 do
    local position, count, first = tonumber(ARGV[at + 1]), tonumber(ARGV[at + 2]), at + 3
    local run = redis.call('HMGET', KEYS[key], 'token', 'length')
    local length, answer = tonumber(run[2]), {WRITTEN}
    if run[1] ~= ARGV[at] then
        answer = {VOID}
    elseif position + count <= length then
        for offset = 0, count - 1 do
            if redis.call('LINDEX', KEYS[key + 1], position + offset) ~= ARGV[first + offset] then
                answer = {MISPLACED}
                break
            end
        end
    elseif position == length and redis.call('LLEN', KEYS[key + 1]) == length then
        -- Lua unpacks only a few thousand values at once.
        for start = first, first + count - 1, 1000 do
            redis.call('RPUSH', KEYS[key + 1], unpack(ARGV, start, math.min(start + 999, first + count - 1)))
        end
        redis.call('HSET', KEYS[key], 'length', length + count)
    else
        answer = {MISPLACED}
    end
    answers[#answers + 1] = answer
    at = first + count
end
return table.concat(answers)
"""

# KEYS: hashes. Gives finished, updated_at, the live owner and the label of each; nothing for one that does not exist.
ENTRIES = (
    _NOW
    + """
local entries = {}
for index, key in ipairs(KEYS) do
    local run = redis.call('HMGET', key, 'finished', 'updated_at', 'owner', 'expires', 'label')
    entries[index] = {run[1], run[2], run[4] and tonumber(run[4]) > now and run[3], run[5]}
end
return entries
"""
)

# KEYS: hashes. ARGV: a token and a label for each.
LABEL = """
for index, key in ipairs(KEYS) do
    if redis.call('HGET', key, 'token') == ARGV[2 * index - 1] then
        redis.call('HSET', key, 'label', ARGV[2 * index])
    end
end
"""

# KEYS: the index of blobs, then the blobs. ARGV: their names. A full server would refuse this as a transaction.
DELETE_BLOBS = "redis.call('UNLINK', unpack(KEYS, 2)) redis.call('ZREM', KEYS[1], unpack(ARGV))"
