//! The rule for all that tenants share: none takes more than half of what the others leave.

/// How much more a tenant may take that holds `held`, while `free` is nobody's.
/// The half is rounded up, so that the last unit can be used.
pub fn headroom(held: u64, free: u64) -> u64 {
    // The same as (held + free) / 2 - held, but it cannot overflow.
    free.saturating_sub(held).div_ceil(2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_gets_half_of_what_the_others_leave_and_no_more() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let capacity = u64::MAX >> random.u32(..64);
            let mut held = vec![0; random.usize(1..8)];
            for _ in 0..200 {
                let (tenant, free) = (random.usize(..held.len()), capacity - held.iter().sum::<u64>());
                let (own, room) = (held[tenant], headroom(held[tenant], free));
                let half = (own + free).div_ceil(2);
                assert_eq!(own + room, half.max(own), "seed {seed}");
                assert!(room < free || free <= 1, "seed {seed}: nothing is left for a newcomer");
                assert!(own > 0 || free == 0 || room > 0, "seed {seed}: a newcomer gets nothing");
                held[tenant] = match random.u8(..3) {
                    0 => random.u64(..=own),
                    1 => own + random.u64(..=room),
                    _ => own + room,
                };
            }
        }
    }
}
