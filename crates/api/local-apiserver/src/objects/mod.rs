//! What a write means: defaults, conflicts, generations, finalizers and the namespace cascade.

mod admission;
mod delete;
mod patch;
mod write;

pub(crate) use admission::{FieldValidation, is_label_value, is_qualified_name};
pub(crate) use delete::{Preconditions, delete};
pub(crate) use patch::Patch;
use serde_json::json;
pub(crate) use write::{Edit, Options, Written, create, update};

use crate::access::Grants;
use crate::error::ApiResult;
use crate::kinds::NAMESPACES;
use crate::store::{Key, Transaction};

pub(crate) fn ensure_default_namespace(tx: &mut Transaction) -> ApiResult<()> {
    if tx.rows().body(&Key::of_namespace("default"))?.is_none() {
        let options =
            Options { validation: FieldValidation::Strict, quota: false, grants: Grants::default() };
        create(tx, &NAMESPACES, "", json!({"metadata": {"name": "default"}}), &options)?;
    }
    Ok(())
}

fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DataDir;
    use crate::kinds::SECRETS;
    use crate::store::Store;

    #[tokio::test]
    async fn a_full_namespace_refuses_its_tenant_but_not_the_admin() {
        let (store, ()) = Store::open(&DataDir::temporary().unwrap(), ensure_default_namespace).unwrap();
        let fill = "WITH RECURSIVE n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n WHERE i < 9999)
                    INSERT INTO objects SELECT 'configmaps', 'default', i, 1, '', x'' FROM n";
        store.write(move |tx| Ok(tx.rows().0.execute_batch(fill)?)).await.unwrap();
        let add = |name: &'static str, quota| {
            let options = Options { validation: FieldValidation::Strict, quota, grants: Grants::default() };
            let secret = json!({"metadata": {"name": name}});
            store.write(move |tx| create(tx, &SECRETS, "default", secret, &options).map(drop))
        };
        add("last", true).await.unwrap();
        assert!(add("extra", true).await.unwrap_err().message.contains("exceeded quota"));
        add("extra", false).await.unwrap();
    }
}
