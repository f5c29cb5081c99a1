//! With no limit set, all that a tenant has on a small disk takes at most half of what the others leave.

use meitner_testkit::{Answer, Platform, Tenant, check, eventually, zip};
use serde_json::Value;

use crate::disk::{leave_free, on_a_small_disk};

const MIB: usize = 1 << 20;
/// So a tenant that is alone may take 32 MiB.
const FREE: u64 = 64 << 20;
const OVER_SHARE: &str = "share of the server's disk";

async fn tenant<'a>(platform: &'a Platform, name: &str) -> Tenant<'a> {
    let tenant = platform.tenant(name).await;
    tenant.environment("binary", 0).await;
    tenant
}

/// The result is a function that says `hello`. The error is the build's log.
async fn build(platform: &Platform, tenant: &Tenant<'_>, name: &str, script: &str) -> Result<(), String> {
    let script = format!("#!/bin/sh\nset -e\ncp -R . \"$DEPLOY_PKG\"\n{script}\n");
    let files = [("make", script.as_bytes()), ("run", b"#!/bin/sh\nprintf hello\n")];
    platform.setup.write("source.zip", zip(&files));
    let line = format!("pkg create --name {name} --env binary --src source.zip --buildcmd ./make --no-wait");
    tenant.cli(&line).await.ok();
    let is_over = |status: &Value| status["buildstatus"] == "succeeded" || status["buildstatus"] == "failed";
    let status = async || check(tenant.get(&format!("packages/{name}")).await["status"].take(), is_over);
    let status = eventually(&format!("the build {name}"), status).await;
    if status["buildstatus"] == "succeeded" { Ok(()) } else { Err(status["buildlog"].to_string()) }
}

async fn upload(platform: &Platform, tenant: &Tenant<'_>, mebibytes: usize) -> Answer {
    platform
        .api
        .control("POST", &format!("/tenants/{}/archives", tenant.name), &vec![1; mebibytes * MIB])
        .await
}

#[tokio::test]
async fn a_build_is_stopped_wherever_it_takes_the_space() {
    on_a_small_disk("a_build_is_stopped_wherever_it_takes_the_space", async |platform, disk| {
        let shop = tenant(&platform, "shop").await;
        leave_free(disk, FREE).await;
        for (name, script) in [
            ("tmp", "head -c 40M /dev/zero > $TMPDIR/x; sleep 600"),
            ("home", "head -c 40M /dev/zero > $HOME/x; sleep 600"),
            ("quick", "fallocate --posix -l 40M x"),
            ("deleted", "(exec 3> x; rm x; head -c 40M /dev/zero >&3; sleep 600) & sleep 600"),
            ("deep", "d=$(seq -s / 100); mkdir -p $d; head -c 40M /dev/zero > $d/x; sleep 600"),
            ("inodes", "seq 12000 | xargs touch; sleep 600"),
        ] {
            let log = build(&platform, &shop, name, script).await.expect_err(name);
            assert!(log.contains(OVER_SHARE) && log.contains("must write less"), "{name}: {log}");
        }
        build(&platform, &shop, "within", "fallocate -l 1M x && exit 1; head -c 26M /dev/zero > x")
            .await
            .unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_build_whose_files_cannot_be_found_does_not_keep_the_disk_full() {
    const SEND_FILES: &str = "python3 -c '
import os, socket, tempfile, time
ours, unread = socket.socketpair()
while os.statvfs(\".\").f_bavail * os.statvfs(\".\").f_frsize > 3 << 20:
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(bytes(1 << 20))
        socket.send_fds(ours, [b\"x\"], [file.fileno()])
time.sleep(600)'";
    on_a_small_disk(
        "a_build_whose_files_cannot_be_found_does_not_keep_the_disk_full",
        async |platform, disk| {
            let shop = tenant(&platform, "shop").await;
            leave_free(disk, FREE).await;
            let log = build(&platform, &shop, "sent", SEND_FILES).await.unwrap_err();
            assert!(log.contains("the build was stopped"), "{log}");
        },
    )
    .await;
}

#[tokio::test]
async fn archives_builds_and_unpacked_code_have_one_share() {
    on_a_small_disk("archives_builds_and_unpacked_code_have_one_share", async |platform, disk| {
        let (shop, blog) = (tenant(&platform, "shop").await, tenant(&platform, "blog").await);
        leave_free(disk, FREE).await;
        upload(&platform, &shop, 24).await.ok();
        let script = "head -c 14M /dev/zero > x";
        assert!(build(&platform, &shop, "large", script).await.unwrap_err().contains(OVER_SHARE));
        build(&platform, &blog, "large", script).await.unwrap();

        // Small until it is unpacked.
        build(&platform, &shop, "sparse", "truncate -s 12M $DEPLOY_PKG/x").await.unwrap();
        shop.cli("fn create --name f --pkg sparse --entrypoint run --url /f --no-wait").await.ok();
        let has_failed = |function: &Value| function["status"].to_string().contains(OVER_SHARE);
        assert!(!shop.first_answer("/f").await.is_ok());
        eventually("the cause", async || check(shop.get("functions/f").await, has_failed)).await;

        // Others have shrunk its share below what it holds. It gets no more, but its functions start.
        leave_free(disk, 16 << 20).await;
        assert_eq!(upload(&platform, &shop, 1).await.status, 507);
        shop.function("hello", "binary", "#!/bin/sh\nprintf hello\n", "").await;
        assert_eq!(shop.first_answer("/hello").await.ok(), "hello");
    })
    .await;
}

#[tokio::test]
async fn code_counts_while_it_runs_and_caches_give_way() {
    on_a_small_disk("code_counts_while_it_runs_and_caches_give_way", async |platform, disk| {
        let shop = tenant(&platform, "shop").await;
        leave_free(disk, FREE).await;
        let script = "truncate -s 12M $DEPLOY_PKG/x; head -c 12M /dev/zero > $HOME/x";
        build(&platform, &shop, "app", script).await.unwrap();
        let cached = || platform.setup.data_dir.join("build-caches").read_dir().unwrap().count();
        shop.cli("fn create --name f --pkg app --entrypoint run --url /f").await.ok();
        assert_eq!((shop.first_answer("/f").await.ok(), cached()), ("hello".to_owned(), 1));
        assert_eq!((upload(&platform, &shop, 24).await.status, cached()), (507, 0));

        shop.cli("fn delete --name f").await.ok();
        eventually("room", async || {
            check(upload(&platform, &shop, 24).await.status, |&status| status != 507)
        })
        .await;
    })
    .await;
}
