//! How long a thread runs before another that is waiting may.
#![allow(unsafe_code)]

/// Gives this process's threads, and all that they start, the scheduler's shortest time slice.
///
/// Weights share out processor time, but a thread that wakes still waits for the running one's slice to
/// end, which takes milliseconds beside a tenant that spins. Linux before 6.12 ignores this.
pub fn shorten() {
    #[cfg(target_os = "linux")]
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
