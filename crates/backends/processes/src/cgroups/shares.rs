//! How much of the machine's memory and processes tenants get, together and each.

use meitner_limits::headroom;

/// The least that stays for the server and the host, unless that is over half of all.
const RESERVE: Amounts = Amounts { memory: 256 << 20, processes: 512 };

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amounts {
    pub memory: u64,
    /// Processes and threads together.
    pub processes: u64,
}

/// What all tenants together may have of the server's budget.
pub fn capacity(budget: Amounts) -> Amounts {
    let less_reserve = |all: u64, reserve: u64| all - (all / 8).max(reserve).min(all / 2);
    Amounts {
        memory: less_reserve(budget.memory, RESERVE.memory),
        processes: less_reserve(budget.processes, RESERVE.processes),
    }
}

/// The limit of a tenant that holds `held` while `free` is nobody's: half of what the others leave.
///
/// One that holds more keeps it, and a small margin within its `earlier` limit. With none, the growth of
/// another tenant would leave it no room for its code's pages, and so kill it.
pub fn share(held: u64, free: u64, earlier: u64) -> u64 {
    let with_margin = held.saturating_add((held / 16).min(free / 8));
    held.saturating_add(headroom(held, free)).max(with_margin.min(earlier))
}

/// Whether an amount has changed by enough to act on.
pub fn is_notable(now: u64, before: u64) -> bool {
    now.abs_diff(before) > now / 64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_tenant_takes_more_than_half_of_what_the_others_leave_and_none_loses_what_it_holds() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let all = (u64::MAX >> random.u32(..50)).max(1000);
            // What each holds, and its limit.
            let mut tenants = vec![(0, 0); random.usize(1..8)];
            for _ in 0..200 {
                let free = all - tenants.iter().map(|(held, _)| held).sum::<u64>();
                for (held, limit) in &mut tenants {
                    let (earlier, half) = (*limit, (*held + free).div_ceil(2));
                    *limit = share(*held, free, earlier);
                    assert!(*limit >= half.max(*held), "seed {seed}: it loses what is its due");
                    assert!(*limit <= half.max(earlier), "seed {seed}: its limit rises past half");
                    assert!(
                        *limit <= half || *limit - *held <= *held / 16,
                        "seed {seed}: it keeps unused room"
                    );
                    assert!(
                        *limit - *held <= free.div_ceil(2),
                        "seed {seed}: it leaves a newcomer too little"
                    );
                }
                let chosen = random.usize(..tenants.len());
                let (held, limit) = &mut tenants[chosen];
                *held = if random.bool() { *limit } else { random.u64(..=*limit) };
            }
        }
    }

    #[test]
    fn the_server_and_the_host_keep_a_reserve() {
        let of = |memory: u64, processes| capacity(Amounts { memory: memory << 20, processes });
        assert_eq!(of(8192, 32_768), Amounts { memory: 7168 << 20, processes: 28_672 });
        assert_eq!(of(1024, 2000), Amounts { memory: 768 << 20, processes: 1488 });
        assert_eq!(of(256, 100), Amounts { memory: 128 << 20, processes: 50 });
    }
}
