"""For each class, creates a randomized command line that opens one connection."""

from collections.abc import Callable
from random import Random

from tcc.examples.recorder.servers import DATABASE_USERS, PAGES, WORDS

Command = list[str]


def create_http_command(rng: Random) -> Command:
    page = f"{rng.choice(WORDS)}.{rng.choice([*PAGES, 'png'])}"
    requests = [
        (page, []),
        (f"{page}?version={rng.randrange(1000)}", ["--compressed"]),
        (page, ["--head"]),
        (page, ["--http1.0"]),
        (f"old/{page}", []),
        (f"api/{rng.choice(WORDS)}", ["--json", _generate_json_reading(rng)]),
        (f"api/{rng.choice(WORDS)}", ["-X", "PUT", "--data", f"level={rng.random():.2}"]),
        (f"api/{rng.choice(WORDS)}/{rng.randrange(9999)}", ["-X", "DELETE"]),
    ]
    path, method = rng.choice(requests)
    cookie = f"Cookie: id={_generate_token(rng)}"
    optional_headers = ["Accept-Language: en", "Cache-Control: no-cache", cookie]
    headers = [f"-H{header}" for header in rng.sample(optional_headers, rng.randint(0, 3))]
    return _create_curl_command(f"http://{_generate_host_name(rng)}/{path}", *method, *headers)


def create_tls_command(rng: Random) -> Command:
    if rng.random() < 0.5:
        version = ["--tls-max", rng.choice(["1.2", "1.3"])]
        protocol = rng.choice(["--http1.1", "--http2", "--no-alpn"])
        url = f"https://{_generate_host_name(rng)}/"
        return _create_curl_command(url, "--insecure", *version, protocol)
    groups = _join_random_subset(rng, ["X25519", "P-384", "P-521", "X448"], ":") + ":P-256"
    sni = rng.choice([["-servername", _generate_host_name(rng)], ["-noservername"]])
    version = [rng.choice(["-tls1_2", "-tls1_3"])]
    return ["openssl", "s_client", "-connect", "127.0.0.1:443", "-groups", groups, *sni, *version]


def create_ssh_command(rng: Random) -> Command:
    if rng.random() < 0.15:
        return ["ssh-keyscan", "-t", "ed25519", "127.0.0.1"]
    algorithms = {
        "Ciphers": ["aes128-ctr", "aes256-ctr", "chacha20-poly1305@openssh.com"],
        "KexAlgorithms": ["curve25519-sha256", "ecdh-sha2-nistp256", "ecdh-sha2-nistp384"],
        "MACs": ["hmac-sha2-256", "hmac-sha2-512", "umac-128-etm@openssh.com"],
        "Compression": [rng.choice(["yes", "no"])],
    }
    names = rng.sample(sorted(algorithms), rng.randint(0, len(algorithms)))
    options = [f"-o{name}={_join_random_subset(rng, algorithms[name], ',')}" for name in names]
    settings = ["BatchMode=yes", "PubkeyAuthentication=no", "UserKnownHostsFile=/dev/null"]
    return ["ssh", "-Fnone", *options, *(f"-o{option}" for option in settings), "guest@127.0.0.1"]


def create_mqtt_command(rng: Random) -> Command:
    topic = "/".join(rng.sample(WORDS, rng.randint(1, 4)))
    client_id = f"{rng.choice(WORDS)}-{_generate_token(rng)[:6]}"
    options = [
        *("-h", "127.0.0.1", "-t", topic, "-i", client_id),
        *("-V", rng.choice(["31", "311", "5"]), "-q", rng.choice("0012")),
        *rng.choice([[], ["-k", str(rng.randint(5, 600))], ["-u", rng.choice(WORDS)]]),
    ]
    if rng.random() < 0.3:
        return ["mosquitto_sub", *options, "-E"]
    messages = [_generate_json_reading(rng), "on", "off", f"{rng.uniform(-5, 40):.1f}"]
    return ["mosquitto_pub", *options, "-m", rng.choice(messages), *rng.choice([[], ["-r"]])]


def create_redis_command(rng: Random) -> Command:
    word, number = rng.choice(WORDS), str(rng.randrange(500))
    commands = [
        ["SET", f"{word}:{number}", _generate_json_reading(rng)],
        ["SETEX", f"login:{_generate_token(rng)}", "3600", word],
        ["GET", f"{word}:{number}"],
        ["INCRBY", f"count:{word}", number],
        ["HSET", f"state:{word}", rng.choice(WORDS), number],
        ["HGETALL", f"state:{word}"],
        ["LPUSH", f"queue:{word}", _generate_token(rng), _generate_token(rng)],
        ["LRANGE", f"queue:{word}", "0", number],
        ["PUBLISH", word, _generate_json_reading(rng)],
    ]
    command = rng.choice(commands)
    options = rng.choice([[], [], ["-n", str(rng.randint(1, 3))], ["-r", "2"], ["-3"]])
    return ["redis-cli", "-h", "127.0.0.1", *options, *command]


def create_postgresql_command(rng: Random) -> Command:
    user, database = rng.choices(DATABASE_USERS, k=2)
    queries = [
        f"SELECT generate_series(1, {rng.randint(1, 9)})",
        f"SELECT upper('{rng.choice(WORDS)}'), {rng.random():.3} * 2",
        f"CREATE TEMP TABLE {rng.choice(WORDS)}_log (id int)",
    ]
    query = rng.choice(queries)
    encryption = rng.choice(["disable", "prefer"])  # the server declines TLS
    address = f"host=127.0.0.1 user={user} dbname={database} sslmode={encryption}"
    return ["psql", "-X", f"{address} application_name={rng.choice(WORDS)}", "-c", query]


CLIENTS: dict[str, Callable[[Random], Command]] = {
    "http": create_http_command,
    "mqtt": create_mqtt_command,
    "postgresql": create_postgresql_command,
    "redis": create_redis_command,
    "ssh": create_ssh_command,
    "tls": create_tls_command,
}


def _create_curl_command(url: str, *options: str) -> Command:
    return ["curl", "--disable", "--silent", "--connect-to", "::127.0.0.1:", url, *options]


def _generate_host_name(rng: Random) -> str:
    return f"{rng.choice(WORDS)}.example.{rng.choice(['com', 'net', 'org'])}"


def _generate_json_reading(rng: Random) -> str:
    return f'{{"{rng.choice(WORDS)}": {rng.uniform(0, 1000):.{rng.randint(0, 3)}f}}}'


def _generate_token(rng: Random) -> str:
    return rng.randbytes(8).hex()


def _join_random_subset(rng: Random, items: list[str], separator: str) -> str:
    return separator.join(rng.sample(items, rng.randint(1, len(items))))
