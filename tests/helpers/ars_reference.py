"""ARS in pure Python, from the definitions of FIPS 197. It shares no code or table with isorand."""

_KEY_INCREMENTS = 0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B
_MIX_COEFFICIENTS = 2, 3, 1, 1


def _multiply_bytes(a, b):
    """Multiply polynomials over GF(2), modulo x^8 + x^4 + x^3 + x + 1."""
    product = 0
    for bit in range(8):
        product ^= (b >> bit & 1) * a << bit
    for bit in range(14, 7, -1):
        product ^= (product >> bit & 1) * 0b100011011 << bit - 8
    return product


def _substitute_byte(byte):
    inverse = next((x for x in range(256) if _multiply_bytes(byte, x) == 1), 0)
    bits = [inverse >> i & 1 for i in range(8)]
    parities = (sum(bits[(i + j) % 8] for j in (0, 4, 5, 6, 7)) % 2 for i in range(8))
    return sum(parity << i for i, parity in enumerate(parities)) ^ 0x63


_S_BOX = [_substitute_byte(byte) for byte in range(256)]
_PRODUCTS = {x: [_multiply_bytes(x, byte) for byte in range(256)] for x in _MIX_COEFFICIENTS}


def _mix_byte(state, column, row):
    result = 0
    for distance, coefficient in enumerate(_MIX_COEFFICIENTS):
        result ^= _PRODUCTS[coefficient][state[4 * column + (row + distance) % 4]]
    return result


def compute_ars(counter, key, round_count=7):
    """Return the block of four counter words and four key words. Bytes are in column order."""
    state = b"".join(word.to_bytes(4, "little") for word in counter)
    key_halves = key[0] + key[1] * 2**32, key[2] + key[3] * 2**32
    cells = [(column, row) for column in range(4) for row in range(4)]
    for round_index in range(round_count + 1):
        if round_index > 0:
            state = [_S_BOX[state[4 * ((column + row) % 4) + row]] for column, row in cells]
        if 0 < round_index < round_count:
            state = [_mix_byte(state, column, row) for column, row in cells]
        round_key = b"".join(
            ((half + round_index * increment) % 2**64).to_bytes(8, "little")
            for half, increment in zip(key_halves, _KEY_INCREMENTS, strict=True)
        )
        state = bytes(x ^ y for x, y in zip(state, round_key, strict=True))
    return [int.from_bytes(state[i : i + 4], "little") for i in range(0, 16, 4)]
