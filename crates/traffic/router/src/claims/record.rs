//! The ConfigMap that holds one tenant's claims.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{ClaimKey, ClaimSet};
use crate::matching::Claim;

pub(super) const LABEL: &str = "meitner/route-claims";
pub(super) const NAME_PREFIX: &str = "route-claims-";
const FORMAT: &str = "1";
/// A ConfigMap holds 1 MiB, and a claim takes 49 bytes.
const MAX_CLAIMS: usize = 20_000;

#[derive(Deserialize)]
pub(super) struct Record {
    data: Data,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Data {
    format: String,
    namespace_uid: String,
    /// A line for each: `KEY SINCE CREATED`.
    claims: String,
}

impl Record {
    /// None if they were made by an earlier namespace of the same name.
    pub fn claims(&self, namespace_uid: &str) -> ClaimSet {
        if self.data.format != FORMAT || self.data.namespace_uid != namespace_uid {
            return ClaimSet::new();
        }
        let parse = |line: &str| {
            let mut words = line.split(' ');
            let key = ClaimKey::decode(words.next()?)?;
            Some((key, Claim { since: words.next()?.parse().ok()?, created: words.next()?.parse().ok()? }))
        };
        self.data.claims.lines().filter_map(parse).collect()
    }
}

/// The earliest claims, as many as fit.
pub(super) fn storable(claims: &ClaimSet) -> ClaimSet {
    if claims.len() <= MAX_CLAIMS {
        return claims.clone();
    }
    let mut by_age: Vec<_> = claims.iter().map(|(key, claim)| (*claim, *key)).collect();
    by_age.sort_unstable();
    by_age.into_iter().take(MAX_CLAIMS).map(|(claim, key)| (key, claim)).collect()
}

pub(super) fn config_map(namespace: &str, uid: &str, claims: &ClaimSet) -> Value {
    let line =
        |(key, claim): (&ClaimKey, &Claim)| format!("{} {} {}\n", key.encode(), claim.since, claim.created);
    json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {
            "name": format!("{NAME_PREFIX}{namespace}"),
            "labels": {LABEL: "true"},
            "ownerReferences": [{"apiVersion": "v1", "kind": "Namespace", "name": namespace, "uid": uid}],
        },
        "data": {"format": FORMAT, "namespaceUid": uid, "claims": claims.iter().map(line).collect::<String>()},
    })
}

#[cfg(test)]
mod tests {
    use http::Method;

    use super::*;
    use crate::{PathKind, Template};

    #[test]
    fn format_1_is_read_by_its_namespace_alone() {
        let key = ClaimKey::new(None, &Template::parse("/u/{id}", PathKind::Exact).unwrap(), &Method::GET);
        let claims = ClaimSet::from([(key, Claim { since: 7, created: 5 })]);
        let stored = config_map("shop", "uid", &claims);
        assert_eq!(stored["data"]["claims"], "C_6TzsqIQpn-clq38PQI 7 5\n");
        let record: Record = serde_json::from_value(stored).unwrap();
        assert_eq!((record.claims("uid"), record.claims("later")), (claims, ClaimSet::new()));
    }

    #[test]
    fn the_most_claims_fit_in_a_config_map() {
        let claim = |number: u64| {
            let mut key = [0; 15];
            key[..8].copy_from_slice(&number.to_be_bytes());
            (ClaimKey(key), Claim { since: 4_000_000_000_000_000 - number, created: 4_000_000_000 })
        };
        let kept = storable(&(0..=MAX_CLAIMS as u64).map(claim).collect());
        assert!(kept.len() == MAX_CLAIMS && !kept.contains_key(&claim(0).0));
        assert!(config_map("shop", "uid", &kept).to_string().len() < 1 << 20);
    }
}
