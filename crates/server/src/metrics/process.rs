//! The `process_*` metrics that Prometheus's own clients give.

use std::fs;

use rustix::{param, process};

use super::text::{Exposition, Family, counter, gauge};

const CPU: Family = counter("process_cpu_seconds_total", "CPU time of the server, without its instances.");
const RESIDENT: Family = gauge("process_resident_memory_bytes", "Resident memory.");
const VIRTUAL: Family = gauge("process_virtual_memory_bytes", "Virtual memory.");
const STARTED: Family = gauge("process_start_time_seconds", "When the process started, since 1970.");
const OPEN: Family = gauge("process_open_fds", "Open file descriptors.");
const MAX_OPEN: Family = gauge("process_max_fds", "The limit on open file descriptors.");

/// Leaves out what `/proc` does not tell.
pub fn add_to(out: &mut Exposition) {
    let stat = fs::read_to_string("/proc/self/stat").unwrap_or_default();
    // Numbered as in proc(5). The second field, the name, may hold spaces.
    let field =
        |number: usize| stat.rsplit_once(')')?.1.split_whitespace().nth(number - 3)?.parse::<f64>().ok();
    let seconds = |number| Some(field(number)? / param::clock_ticks_per_second() as f64);
    let values = [
        (CPU, seconds(14).zip(seconds(15)).map(|(user, system)| user + system)),
        (STARTED, boot_time().zip(seconds(22)).map(|(boot, later)| boot + later)),
        (VIRTUAL, field(23)),
        (RESIDENT, field(24).map(|pages| pages * param::page_size() as f64)),
        (OPEN, fs::read_dir("/proc/self/fd").ok().map(|entries| entries.count() as f64)),
        (MAX_OPEN, process::getrlimit(process::Resource::Nofile).current.map(|most| most as f64)),
    ];
    for (family, value) in values {
        value.into_iter().for_each(|value| out.add(family, &[], value));
    }
}

fn boot_time() -> Option<f64> {
    fs::read_to_string("/proc/stat").ok()?.lines().find_map(|line| line.strip_prefix("btime ")?.parse().ok())
}
