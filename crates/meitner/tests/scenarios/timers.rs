use meitner_testkit::{check, eventually, setup};

#[tokio::test]
async fn a_timer_whose_calls_fail_shows_it_with_a_command_that_tells_why() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    shop.environment("python", 0).await;
    shop.function("report", "python", "def main():\n  raise ValueError('no printer')", "").await;
    let create = [
        "timer",
        "create",
        "--name",
        "tick",
        "--function",
        "report",
        "--cron",
        "@every 1s",
        "-n",
        &shop.name,
    ];
    platform.cli_as(&platform.kubeconfig, &create).await.ok();
    let shown = async |line: &str, part: &str| {
        eventually(part, async || check(platform.cli(line).await.ok(), |text| text.contains(part))).await
    };
    let list = shown(&format!("timer list -o wide -n {}", shop.name), "CallFailed").await;
    let command = list.split('`').nth(1).unwrap();
    shown(command.strip_prefix("meitner ").unwrap(), "no printer").await;
    // Deploying the cure must not fail for a timer that has yet to try it.
    assert!(shop.cli("timer update --name tick --function report").await.stderr.contains("Warning"));
}
