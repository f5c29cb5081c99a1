// Prints how many ConfigMaps each tenant has. Label a namespace `fission.io/managed=true` to add it.

use k8s_openapi::api::core::v1::ConfigMap;
use meitner_tenancy::{BoxError, Scope, Settings, Stage, Subscriber, Tenancy};

struct Census;

impl Subscriber for Census {
    type State = String;

    fn name(&self) -> &'static str {
        "census"
    }

    fn stage(&self) -> Stage {
        Stage::Workloads
    }

    async fn onboard(&self, scope: Scope) -> Result<String, BoxError> {
        let mut config_maps = scope.feed::<ConfigMap>();
        let name = scope.name().to_owned();
        scope.spawn(async move {
            loop {
                println!("{name} has {} ConfigMaps", config_maps.next().await.len());
            }
        });
        Ok(scope.name().to_owned())
    }

    async fn offboard(&self, name: &String) {
        println!("{name} has left");
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let client = meitner_tenancy::client(kube::Config::infer().await?)?;
    let settings = Settings { event_source: None, ..Settings::default() };
    let tenancy = Tenancy::builder(client, settings).subscriber(Census).start();
    tokio::signal::ctrl_c().await?;
    tenancy.shutdown().await;
    Ok(())
}
