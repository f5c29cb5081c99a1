//! The tests that depend on the system, under qemu: Debian's kernel, with systemd and cgroup v2.
//! The guest has no network, and sees the host's files read-only. Its scripts are in `tools/xtask/vm`.

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};

use crate::{
    cargo,
    shell::{Run, command, target},
    tools,
};

/// The first that the package lists have. The sandbox is whole from Linux 6.12.
const KERNELS: [&str; 2] = ["linux-image-6.12-amd64", "linux-image-amd64"];
const MODULES: [&str; 6] = [
    "fs/netfs/netfs",
    "net/9p/9pnet",
    "net/9p/9pnet_virtio",
    "fs/9p/9p",
    "fs/overlayfs/overlay",
    "drivers/net/veth",
];
/// The guest runs the host's programs. Each package with a file of it.
const INSTALLED: [(&str, &str); 4] = [
    ("qemu-system-x86", "/usr/bin/qemu-system-x86_64"),
    ("libpam-systemd", "/usr/share/pam-configs/systemd"),
    ("dbus-user-session", "/usr/lib/systemd/user/dbus.socket"),
    ("python3", "/usr/bin/python3"),
];
/// Emulation is slow, and the other tests of that suite do not depend on the system.
const ISOLATION_TESTS: &str = "shares::";
const TIMEOUT: &str = "2h";
const PASSED: &str = "vm: all passed";

/// A `filter` picks tests by a part of their name, from the whole of both suites.
pub fn run_tests(filter: Option<&str>) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the guest runs this machine's programs, which must be x86-64");
    for (package, _) in INSTALLED.iter().filter(|(_, file)| !Path::new(file).exists()) {
        tools::install(package).with_context(|| format!("install {package} and run this again"))?;
    }
    let files = fetch_kernel()?;
    let built = cargo::build(&["--workspace", "--bins", "--test=processes", "--test=isolation"])?;
    let script = suites(built.path("processes")?, built.path("isolation")?, filter);
    let staging = target("tools/vm/initrd");
    fs::write(staging.join("suites"), script)?;
    for name in ["init", "run-tests", "tests.service"] {
        fs::copy(Path::new("tools/xtask/vm").join(name), staging.join(name))?;
    }
    fs::set_permissions(staging.join("init"), fs::Permissions::from_mode(0o755))?;
    command("sh")
        .args(["-c", "find . | ./busybox cpio -o -H newc >../initrd.cpio"])
        .current_dir(&staging)
        .run()?;
    boot(&files)
}

/// Returns the folder with `vmlinuz` and `initrd`.
fn fetch_kernel() -> Result<PathBuf> {
    let (folder, unpacked) = (target("tools/vm"), target("tools/vm/unpacked"));
    if folder.join("vmlinuz").exists() {
        return Ok(folder);
    }
    tools::update_package_lists()?;
    let depends = |name| tools::apt("apt-cache").args(["depends", name]).read().ok();
    let named = |text: String| {
        Some(text.split_once("Depends: linux-image-")?.1.split_whitespace().next()?.to_owned())
    };
    let version =
        KERNELS.into_iter().find_map(|name| named(depends(name)?)).context("apt knows no Debian kernel")?;
    tools::unpack(&[&format!("linux-image-{version}"), "busybox-static"], &unpacked)?;

    // Newer packages keep under /usr what older ones have at the top.
    let find = |path: &str| {
        [unpacked.join(path), unpacked.join("usr").join(path)].into_iter().find(|it| it.exists())
    };
    let modules = MODULES.map(|module| format!("lib/modules/{version}/kernel/{module}.ko.xz"));
    fs::create_dir_all(folder.join("initrd"))?;
    for path in modules.iter().map(String::as_str).chain(["bin/busybox"]) {
        let file = find(path).with_context(|| format!("Debian's packages have no {path}"))?;
        fs::rename(&file, folder.join("initrd").join(file.file_name().unwrap_or_default()))?;
    }
    fs::rename(unpacked.join(format!("boot/vmlinuz-{version}")), folder.join("vmlinuz"))?;
    fs::remove_dir_all(unpacked)?;
    Ok(folder)
}

fn suites(processes: &Path, isolation: &Path, filter: Option<&str>) -> String {
    let quoted = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
    let path = |path: &Path| quoted(&path.to_string_lossy());
    let scratch = isolation.ancestors().nth(3).unwrap_or(isolation).join("tmp");
    let above: Vec<_> = isolation.ancestors().skip(1).map(path).collect();
    format!(
        "if [ \"${{1:-}}\" = --prepare ]; then
    chmod o+x {above}
    exec install -d -m 1777 {scratch}
fi
export PATH=/usr/local/bin:/usr/bin:/bin MEITNER_TEST_IN_VM=1
cd /
{} --test-threads=1 {}; first=$?
{} --test-threads=1 --color=never {} && exit $first
",
        path(processes),
        filter.map(quoted).unwrap_or_default(),
        path(isolation),
        quoted(filter.unwrap_or(ISOLATION_TESTS)),
        above = above.join(" "),
        scratch = path(&scratch),
    )
}

fn boot(files: &Path) -> Result<()> {
    let flags = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let has_kvm = flags.split_whitespace().any(|flag| flag == "vmx" || flag == "svm");
    let mut qemu = command("timeout");
    qemu.args(["--foreground", TIMEOUT, "qemu-system-x86_64", "-nodefaults", "-no-reboot", "-m", "4G"]);
    qemu.args(if has_kvm {
        &["-accel", "kvm", "-accel", "tcg", "-smp", "2"][..]
    } else {
        &["-accel", "tcg"]
    });
    qemu.args(["-nic", "none", "-display", "none", "-serial", "stdio"]);
    qemu.args(["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"]);
    qemu.arg("-kernel").arg(files.join("vmlinuz")).arg("-initrd").arg(files.join("initrd.cpio"));
    qemu.args(["-append", "console=ttyS0 loglevel=1 panic=-1 mitigations=off systemd.show_status=error"]);
    let mut guest = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot start qemu")?;
    let mut passed = false;
    for line in BufReader::new(guest.stdout.take().context("qemu has no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        passed |= line == PASSED;
        println!("{line}");
    }
    let status = guest.wait()?;
    ensure!(passed, "the tests in the guest failed, or did not end (qemu: {status})");
    Ok(())
}
