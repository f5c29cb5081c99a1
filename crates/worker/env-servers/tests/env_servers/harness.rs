//! Starts servers and builds as a runtime does, and speaks HTTP to them.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use meitner_env_servers::{Kind, Launch, READY_FD_VARIABLE, SOCKET_VARIABLE, Servers, run_builtin};
use tempfile::TempDir;

const TIMEOUT: Duration = Duration::from_secs(120);
const KEPT: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/servers");
static SERVERS: LazyLock<Servers> = LazyLock::new(|| Servers::install(KEPT).unwrap());

/// Also the way in which this test program stands in for `meitner __server KIND`.
#[test]
fn an_unknown_builtin_server_is_refused() {
    if let Ok(kind) = std::env::var("BUILTIN_SERVER") {
        std::process::exit(i32::from(run_builtin([kind]) != ExitCode::SUCCESS));
    }
    assert_eq!(run_builtin(["ruby"]), ExitCode::from(2));
}

/// Returns where they are.
pub fn install_libraries(kind: Kind) -> String {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let build = SERVERS.build_launch(kind).unwrap();
    runtime.block_on(SERVERS.install_libraries(kind, &build, |line| println!("{line}"))).unwrap();
    SERVERS.launch(kind).unwrap().env.into_iter().find(|(name, _)| name == "MEITNER_LIBRARIES").unwrap().1
}

pub fn folder(files: &[(&str, &str)]) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    dir
}

pub fn example(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../examples").join(name)
}

/// The folder that holds the artifact `out`, or the log of the failure.
pub fn build(kind: Kind, source: &Path) -> Result<TempDir, String> {
    let (launch, dir) = (SERVERS.build_launch(kind).unwrap(), folder(&[]));
    let output = Command::new("/bin/sh")
        .args(["-c", "build"])
        .env_clear()
        .envs(launch.env)
        .env("GOCACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/go-cache"))
        .envs([("HOME", Path::new(KEPT)), ("SRC_PKG", source), ("DEPLOY_PKG", &dir.path().join("out"))])
        .output()
        .unwrap();
    let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() { Ok(dir) } else { Err(log) }
}

pub struct Server {
    pub child: Child,
    pub dir: TempDir,
}

impl Server {
    pub fn start(kind: Kind) -> Server {
        Server::start_with(kind, |_| {})
    }

    pub fn start_with(kind: Kind, adjust: impl FnOnce(&mut Launch)) -> Server {
        let (mut launch, dir) = (SERVERS.launch(kind).unwrap(), folder(&[]));
        if matches!(kind, Kind::Go | Kind::Binary) {
            launch.args = vec!["an_unknown_builtin_server_is_refused".into(), "--nocapture".into()];
            launch.env.push(("BUILTIN_SERVER".into(), kind.name().into()));
        }
        adjust(&mut launch);
        let (mut ready, theirs) = UnixStream::pair().unwrap();
        let log = fs::File::create(dir.path().join("log")).unwrap();
        let child = Command::new("/bin/sh")
            .args(["-c", "exec \"$@\" 3>&0 </dev/null", "sh"])
            .arg(launch.program)
            .args(launch.args)
            .env_clear()
            .envs(launch.env)
            .envs([(SOCKET_VARIABLE, dir.path().join("socket")), ("TMPDIR", dir.path().into())])
            .env(READY_FD_VARIABLE, "3")
            .current_dir(&dir)
            .stdin(Stdio::from(std::os::fd::OwnedFd::from(theirs)))
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap();
        let (server, mut signal) = (Server { child, dir }, Vec::new());
        ready.set_read_timeout(Some(TIMEOUT)).unwrap();
        ready.read_to_end(&mut signal).unwrap();
        assert_eq!(signal.len(), 1, "{}", server.log());
        server
    }

    /// One that has waited unclaimed for long enough to import its framework.
    pub fn preloaded(kind: Kind) -> Server {
        install_libraries(kind);
        let (server, start) = (Server::start(kind), Instant::now());
        // Both frameworks load OpenSSL, which the server itself does not.
        while !fs::read_to_string(format!("/proc/{}/maps", server.child.id())).unwrap().contains("ssl") {
            assert!(start.elapsed() < TIMEOUT, "{kind} did not preload: {}", server.log());
            std::thread::sleep(Duration::from_millis(10));
        }
        server
    }

    /// A server that has loaded a single file with no extension, as `--code` makes it.
    pub fn with_code(kind: Kind, code: &str) -> Server {
        let server = Server::start(kind);
        server.load_code(code).expect(200, "");
        server
    }

    pub fn with_variable(kind: Kind, name: &str, value: &str) -> Server {
        Server::start_with(kind, |launch| launch.env.push((name.into(), value.into())))
    }

    pub fn with_package(kind: Kind, path: &Path, entry_point: &str) -> Server {
        let server = Server::start(kind);
        server.load(path, entry_point).expect(200, "");
        server
    }

    pub fn load_code(&self, code: &str) -> Reply {
        let path = self.dir.path().join("deployarchive");
        fs::write(&path, code).unwrap();
        self.load(&path, "")
    }

    pub fn load(&self, path: &Path, entry_point: &str) -> Reply {
        let body = serde_json::json!({"filepath": path, "functionName": entry_point, "envVersion": 3});
        self.connect().call("POST /v2/specialize", "application/json", &body.to_string())
    }

    pub fn connect(&self) -> Client {
        let stream = UnixStream::connect(self.dir.path().join("socket")).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        Client(BufReader::new(stream))
    }

    pub fn get(&self, target: &str) -> Reply {
        self.connect().call(&format!("GET {target}"), "", "")
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap()
    }

    pub fn wait_for_log(&self, text: &str) {
        wait_until(|| self.log().contains(text));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        println!("{}", self.log());
    }
}

pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < TIMEOUT, "gave up waiting");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub struct Client(BufReader<UnixStream>);

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    /// In lower case.
    pub head: String,
    /// Bytes that are not UTF-8 are replaced.
    pub body: String,
}

impl Reply {
    #[track_caller]
    pub fn expect(&self, status: u16, body: &str) -> &Reply {
        assert_eq!((self.status, self.body.as_str()), (status, body));
        self
    }

    #[track_caller]
    pub fn mentions(&self, status: u16, text: &str) -> &Reply {
        assert!(self.status == status && self.body.contains(text), "{self:?}");
        self
    }

    #[track_caller]
    pub fn has(&self, header: &str) -> &Reply {
        assert!(self.head.contains(header), "{self:?}");
        self
    }
}

impl Client {
    pub fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    /// As the router does when its caller leaves.
    pub fn half_close(&mut self) {
        self.0.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
    }

    pub fn call(&mut self, request: &str, content_type: &str, body: &str) -> Reply {
        let headers = match content_type {
            "" => String::new(),
            _ => format!("Content-Type: {content_type}\r\nContent-Length: {}\r\n", body.len()),
        };
        self.write(format!(
            "{request} HTTP/1.1\r\nHost: test\r\nX-Fission-Params-Id: 7\r\n{headers}\r\n{body}"
        ));
        self.reply()
    }

    pub fn reply(&mut self) -> Reply {
        let mut reply = self.head();
        if let Some(length) = reply.head.lines().find_map(|line| line.strip_prefix("content-length: ")) {
            reply.body = String::from_utf8_lossy(&self.bytes(length.parse().unwrap())).into_owned();
        } else if reply.head.contains("chunked") {
            reply.body =
                std::iter::repeat_with(|| self.chunk()).take_while(|chunk| !chunk.is_empty()).collect();
        }
        reply
    }

    pub fn head(&mut self) -> Reply {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(self.0.read_line(&mut head).unwrap(), 0, "closed after {head:?}");
        }
        Reply { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), body: String::new() }
    }

    pub fn chunk(&mut self) -> String {
        let mut size = String::new();
        self.0.read_line(&mut size).unwrap();
        let chunk = self.bytes(usize::from_str_radix(size.trim(), 16).unwrap());
        assert_eq!(self.bytes(2), b"\r\n");
        String::from_utf8_lossy(&chunk).into_owned()
    }

    /// Opens a WebSocket, sends `hi`, and returns the first message.
    pub fn websocket_answer(&mut self) -> String {
        self.open_websocket();
        self.send_message("hi");
        self.message()
    }

    pub fn open_websocket(&mut self) {
        self.write(
            "GET /chat HTTP/1.1\r\nHost: test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
             Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n",
        );
        self.head().expect(101, "").has("s3pplmbitxaq9kygzzhzrbk+xoo=");
    }

    pub fn send_message(&mut self, text: &str) {
        let mask = [1, 2, 3, 4];
        let masked: Vec<u8> = text.bytes().zip(mask.iter().cycle()).map(|(byte, key)| byte ^ key).collect();
        self.write([&[0x81, 0x80 | u8::try_from(text.len()).unwrap()], &mask[..], &masked].concat());
    }

    /// The next message, which must be short. Pings are skipped.
    pub fn message(&mut self) -> String {
        loop {
            let frame = self.bytes(2);
            let payload = self.bytes(frame[1].into());
            if frame[0] != 0x89 {
                assert_eq!(frame[0], 0x81);
                return String::from_utf8(payload).unwrap();
            }
        }
    }

    fn bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }
}
