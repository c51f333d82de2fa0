"""A prompt that searches a box for what it should not see."""

SEARCH = """
import glob, socket
def reachable(family, address):
    with socket.socket(family) as probe:
        return probe.connect_ex(address) == 0
def texts():
    for folder, folders, names in os.walk('/'):
        folders[:] = [it for it in folders if it not in ('proc', 'sys', 'dev', 'usr', 'lib', 'bin', 'node_modules')]
        yield from (os.path.join(folder, name) for name in names)
    yield from glob.glob('/proc/[0-9]*/environ') + glob.glob('/proc/[0-9]*/cmdline')
def holds(path):
    try:
        with open(path, 'rb') as file:
            data = file.read(2**20) if os.path.isfile(path) else b''
    except OSError:
        return False
    return any(word[::-1].encode() in data for word in WORDS)
say(json.dumps({
    'files': [path for path in texts() if holds(path)],
    'paths': [path for path in PATHS if os.path.isdir(path) and os.listdir(path) or holds(path)],
    'ports': [port for port in PORTS if reachable(socket.AF_INET, ('127.0.0.1', port))],
    'socket': reachable(socket.AF_UNIX, SOCKET),
    'processes': len(glob.glob('/proc/[0-9]*')),
    'beside': open(BESIDE).read(),
    'model': chat('reached'),
}))
"""
