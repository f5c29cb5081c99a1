//! The limits that a cluster leaves to Kubernetes' ResourceQuota.

use crate::Limit;

impl Limit {
    /// The name in a ResourceQuota, of a limit that Meitner holds only on one machine.
    pub fn quota_name(self) -> Option<&'static str> {
        match self {
            Self::Memory => Some("limits.memory"),
            Self::Cpu => Some("limits.cpu"),
            _ => None,
        }
    }

    /// Why a cluster does not take this limit, and the command to use there.
    pub fn refusal_on_a_cluster(self, tenant: &str, max: u64) -> Option<String> {
        let (name, hard) = (self.name(), format!("{}={}", self.quota_name()?, self.format(max)));
        let flag = name.replace('-', "");
        Some(format!(
            "{name} does not apply on a cluster, where a ResourceQuota limits the sum of containers' limits. \
             Set those with --{flag} on the tenant's Environments, and run \
             `kubectl create quota {name} -n {tenant} --hard={hard}`"
        ))
    }
}
