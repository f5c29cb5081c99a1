//! Keeping a call's waits for a core short, beside a tenant that spins.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use super::group::Group;

const USUAL_WEIGHT: u64 = 100;
const YIELDING_WEIGHT: u64 = 5;

/// The weight of all tenants together, against the server's threads and the host's programs.
///
/// At an equal weight, a thread of the server that has had its turn waits for the next clock tick. So the
/// tenants yield while they have over half of the cores. They stop before busy host programs can starve them.
pub struct TenantsWeight {
    cores: f64,
    sample: (Instant, Duration),
    weight: u64,
}

impl TenantsWeight {
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from) as f64;
        Self { cores, sample: (Instant::now(), Duration::ZERO), weight: USUAL_WEIGHT }
    }

    pub fn update(&mut self, tenants: &Group, period: Duration) {
        let (since, before) = self.sample;
        if since.elapsed() < period {
            return;
        }
        self.sample = (Instant::now(), tenants.cpu_time());
        let used = self.sample.1.saturating_sub(before).div_duration_f64(since.elapsed());
        let weight = if used > self.cores / 2.0 { YIELDING_WEIGHT } else { USUAL_WEIGHT };
        if weight != self.weight && tenants.set_cpu_weight(weight).is_ok() {
            self.weight = weight;
        }
    }
}

/// Gives this process's threads, and all that they start, the scheduler's shortest time slice.
///
/// Weights share out processor time, but a thread that wakes still waits for the running one's slice to
/// end, which takes milliseconds beside a tenant that spins. Linux before 6.12 ignores this.
pub fn shorten_time_slices() {
    for entry in std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
        const SLICE_NANOS: u64 = 100_000;
        let Ok(thread) = entry.file_name().to_string_lossy().parse::<libc::pid_t>() else { continue };
        // SAFETY: zeros are a valid `sched_attr`, and the pointers and the size describe it.
        unsafe {
            let mut settings: libc::sched_attr = std::mem::zeroed();
            if libc::syscall(libc::SYS_sched_getattr, thread, &raw mut settings, size_of_val(&settings), 0)
                == 0
                && settings.sched_policy == libc::SCHED_OTHER as u32
            {
                settings.sched_runtime = SLICE_NANOS;
                libc::syscall(libc::SYS_sched_setattr, thread, &raw const settings, 0);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn tenants_yield_only_while_they_have_most_of_the_processor() {
        let folder = tempfile::tempdir().unwrap();
        let (group, mut weight) =
            (Group::v2(folder.path().to_owned()), TenantsWeight { cores: 4.0, ..TenantsWeight::new() });
        let mut seconds = 0;
        for (cores, expected) in [(3, "5"), (4, "5"), (1, "100")] {
            seconds += 10 * cores;
            weight.sample.0 = Instant::now() - Duration::from_secs(10);
            fs::write(folder.path().join("cpu.stat"), format!("usage_usec {seconds}000000\n")).unwrap();
            fs::File::options().create(true).append(true).open(folder.path().join("cpu.weight")).unwrap();
            weight.update(&group, Duration::ZERO);
            assert_eq!(fs::read_to_string(folder.path().join("cpu.weight")).unwrap(), expected);
        }
    }
}
