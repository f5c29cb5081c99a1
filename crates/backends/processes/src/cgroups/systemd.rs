//! Getting a delegated cgroup from systemd.
//!
//! Cgroups in a unit without `Delegate=yes` are systemd's to change, and its default `OOMPolicy` stops the
//! whole unit when one function is killed for memory. So the server leaves such a unit for a scope of its own.

use std::{
    fs, io,
    os::fd::{AsFd, IntoRawFd},
    path::Path,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::process::geteuid;

use super::group::{Ceiling, read};

const MOVE_TIMEOUT: Duration = Duration::from_secs(30);
/// The operator's restrictions that a process sheds with its cgroup, each with its value when it is not set.
const RESTRICTIONS: [(&str, &str); 5] = [
    ("IPAddressDeny", ""),
    ("SocketBindDeny", ""),
    ("RestrictNetworkInterfaces", "~"),
    ("AllowedCPUs", ""),
    ("DevicePolicy", "auto"),
];

/// The service or scope that the server is in.
pub struct Unit {
    name: String,
    /// Whether a user's manager runs it, and not the system's.
    is_users: bool,
    /// As `systemctl show` prints them.
    properties: String,
}

impl Unit {
    /// `None` where systemd does not run.
    pub fn of(cgroup: &Path) -> Option<Self> {
        Path::new("/run/systemd/system").exists().then_some(())?;
        let mut unit = Self::named_in(cgroup)?;
        let wanted =
            ["Delegate", "MainPID", "KillMode", "Slice"].into_iter().chain(RESTRICTIONS.map(|it| it.0));
        let mut show = command("systemctl", unit.is_users);
        show.arg("show").args(wanted.map(|name| format!("--property={name}"))).args(["--", &unit.name]);
        unit.properties = run(&mut show).unwrap_or_default();
        Some(unit)
    }

    fn named_in(cgroup: &Path) -> Option<Self> {
        let parts = cgroup.iter().rev().filter_map(|part| part.to_str());
        let mut units = parts.filter(|part| part.ends_with(".service") || part.ends_with(".scope"));
        // systemd puts `_` before a name that could be a kernel's file.
        let name = units.next().map(|name| name.strip_prefix('_').unwrap_or(name))?.to_owned();
        Some(Self {
            name,
            is_users: units.any(|outer| outer.starts_with("user@")),
            properties: String::new(),
        })
    }

    fn property(&self, name: &str) -> Option<&str> {
        self.properties.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn is_delegated(&self) -> bool {
        self.property("Delegate") == Some("yes")
    }

    fn is_main_process(&self) -> bool {
        self.property("MainPID") == Some(&std::process::id().to_string())
    }

    /// Moves this process to a new scope with the same limits. The error gives the cause and the cure.
    pub fn leave_for_scope(&self, limits: Ceiling) -> Result<(), String> {
        let asks_user_manager = self.is_users || !geteuid().is_root();
        let is_set = |(name, unset): &(&str, &str)| {
            self.property(name).is_some_and(|value| !value.is_empty() && value != *unset)
        };
        if let Some((restriction, _)) = RESTRICTIONS.into_iter().find(is_set) {
            return Err(self.refusal(&format!("the server would shed its {restriction} by leaving it")));
        }
        // A user's manager may end at any logout, and a system service must outlast that.
        if asks_user_manager && !self.is_users && self.name.ends_with(".service") {
            return Err(self.refusal("only root may leave it"));
        }
        let scope = format!("meitner-{}-{:04x}.scope", std::process::id(), fastrand::u16(..));
        let properties = self.scope_properties(limits, asks_user_manager == self.is_users);
        let mut start = command("busctl", asks_user_manager);
        start.args(["call", "--", "org.freedesktop.systemd1", "/org/freedesktop/systemd1"]);
        start.args(["org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"]);
        start.args([&scope, "fail", &properties.len().to_string()]);
        start.args(properties.iter().flat_map(|property| property.split(' '))).arg("0");

        let stand_in = leave_stand_in().map_err(|error| self.refusal(&format!("cannot run sh: {error}")))?;
        run(&mut start).map_err(|why| self.refusal(&format!("systemd gives no scope: {why}")))?;
        let began = Instant::now();
        while !read(Path::new("/proc/self"), "cgroup").contains(&scope) {
            if began.elapsed() > MOVE_TIMEOUT {
                return Err(self.refusal(&format!("systemd did not start {scope}")));
            }
            thread::sleep(Duration::from_millis(2));
        }
        keep(stand_in);
        tracing::info!("{} has no cgroups for the server, which now runs in {scope}", self.name);
        Ok(())
    }

    /// In the words of `busctl`. Unit names hold no spaces.
    fn scope_properties(&self, limits: Ceiling, has_same_manager: bool) -> Vec<String> {
        let limit = |name, value: Option<u64>| format!("{name} t {}", value.unwrap_or(u64::MAX));
        let mut properties = vec![
            format!("PIDs au 1 {}", std::process::id()),
            "Description s Meitner".to_owned(),
            "Delegate b true".to_owned(),
            "CollectMode s inactive-or-failed".to_owned(),
            limit("MemoryMax", limits.memory),
            limit("TasksMax", limits.processes),
            limit("CPUQuotaPerSecUSec", limits.millicores.map(|it| it.saturating_mul(1000))),
        ];
        if !has_same_manager {
            return properties;
        }
        properties
            .extend(self.property("Slice").filter(|it| !it.is_empty()).map(|it| format!("Slice s {it}")));
        if self.is_main_process() {
            // The service signals its main process wherever that is. At shutdown the scope must wait for the drain.
            properties.push(format!("Before as 1 {}", self.name));
        } else if self.name.ends_with(".service")
            && matches!(self.property("KillMode"), Some("control-group" | "mixed"))
        {
            properties.push(format!("BindsTo as 1 {}", self.name));
        }
        properties
    }

    fn refusal(&self, why: &str) -> String {
        let Self { name, is_users, .. } = self;
        let cure = match (name.ends_with(".service"), is_users) {
            (true, true) => format!("add Delegate=yes under [Service] with `systemctl --user edit {name}`"),
            (true, false) => format!("add Delegate=yes under [Service] with `sudo systemctl edit {name}`"),
            _ if geteuid().is_root() => "run `systemd-run --scope -p Delegate=yes meitner serve`".to_owned(),
            _ => format!("run `sudo loginctl enable-linger {}`", geteuid().as_raw()),
        };
        format!("{name} is not the server's to divide, and {why}; {cure}")
    }
}

/// Starts a process that stays in the unit until the pipe to it closes, so that a login session lasts as
/// long as the server. It also passes on the server's log, which the journal files under the writer's unit.
fn leave_stand_in() -> io::Result<io::PipeWriter> {
    let (reader, writer) = io::pipe()?;
    let output = if is_journal(io::stderr()) { io::stderr().into() } else { Stdio::null() };
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", "trap '' HUP INT TERM; exec 3<&0; cat <&3 &"]).current_dir("/");
    shell.stdin(reader).stdout(output).stderr(Stdio::null()).status()?;
    Ok(writer)
}

fn keep(stand_in: io::PipeWriter) {
    if is_journal(io::stderr()) {
        if is_journal(io::stdout()) {
            let _ = rustix::stdio::dup2_stdout(&stand_in);
        }
        let _ = rustix::stdio::dup2_stderr(&stand_in);
    }
    // Open until the process ends.
    let _ = stand_in.into_raw_fd();
}

fn is_journal(stream: impl AsFd) -> bool {
    let id = rustix::fs::fstat(stream).map(|file| format!("{}:{}", file.st_dev, file.st_ino));
    id.is_ok_and(|id| std::env::var("JOURNAL_STREAM") == Ok(id))
}

fn command(program: &str, of_user_manager: bool) -> Command {
    let mut command = Command::new(program);
    let runtime = format!("/run/user/{}", geteuid().as_raw());
    // The variables may be missing, or name a bus that systemd is not on.
    if of_user_manager && fs::exists(&runtime).unwrap_or(false) {
        command.env("XDG_RUNTIME_DIR", runtime).env_remove("DBUS_SESSION_BUS_ADDRESS");
    }
    command.arg(if of_user_manager { "--user" } else { "--system" });
    command
}

/// Both programs give up by themselves when systemd does not answer.
fn run(command: &mut Command) -> Result<String, String> {
    let output = command.stdin(Stdio::null()).output();
    let output =
        output.map_err(|error| format!("cannot run {}: {error}", command.get_program().display()))?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_unit_is_the_servers() {
        let named = |path: &str| Unit::named_in(Path::new(path)).map(|unit| (unit.name, unit.is_users));
        assert_eq!(named("/cg/system.slice/m.service/sub"), Some(("m.service".into(), false)));
        assert_eq!(named("/cg/user.slice/session-1.scope"), Some(("session-1.scope".into(), false)));
        assert_eq!(named("/cg/user.slice/user@7.service/app.slice/t.scope"), Some(("t.scope".into(), true)));
        assert_eq!(named("/cg/"), None);
    }
}
