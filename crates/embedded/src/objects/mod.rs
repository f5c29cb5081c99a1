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
