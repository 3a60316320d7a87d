//! `cargo xtask verify-azure`.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use azure_ccm_arm_fidelity::verify::{Account, Arm, Check, MAX_CONCURRENT_CHECKS, Place, checks, verify};
use azure_ccm_arm_sim::{LOCATION, SUBSCRIPTION, Sim};
use clap::Parser;

/// Asks Azure about each behaviour that azure-ccm rests on and no recording shows
///
/// Without --subscription, it asks the simulator and costs nothing. Exits with 0 if all is as expected, with 1 if not, and
/// with 2 if it could not run or could not delete its resource group.
#[derive(Parser)]
#[command(bin_name = "cargo xtask verify-azure")]
struct Options {
    /// The id or name of a subscription to which `az` is signed in
    #[arg(long, requires = "location")]
    subscription: Option<String>,
    /// The region in which to make resources, such as westeurope
    #[arg(long, requires = "subscription")]
    location: Option<String>,
    /// The size of the VMs; it must be x64 and take a generation 2 image
    #[arg(long, default_value = "Standard_D2s_v5")]
    vm_size: String,
    /// Run only this check; may be repeated
    #[arg(long, value_name = "CHECK")]
    only: Vec<String>,
    /// The folder for the exchanges [default: target/ and the name of the resource group]
    #[arg(long, value_name = "FOLDER")]
    save: Option<PathBuf>,
    /// Do not ask before making resources
    #[arg(long)]
    yes: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    run(Options::parse()).await.unwrap_or_else(|error| {
        say(&format!("error: {error:#}"));
        ExitCode::from(2)
    })
}

async fn run(options: Options) -> Result<ExitCode> {
    let checks = select(&options.only)?;
    let (arm, place) = match options.subscription.as_deref().zip(options.location.as_deref()) {
        Some((subscription, location)) => {
            let account = Account::find(subscription).await?;
            let arm = Arm::of(&account)?;
            arm.check_sign_in().await?;
            let place = Place::new(&account.subscription, location, &options.vm_size);
            say(&describe_plan(&account, &place, &checks));
            ensure!(options.yes || is_confirmed()?, "not confirmed, so nothing was made");
            (arm, place)
        }
        None => {
            say("Asking the simulator. To ask Azure, give --subscription and --location.");
            tokio::time::pause();
            let sim = Sim::new();
            (Arm::simulated(&sim)?, Place::new(SUBSCRIPTION, LOCATION, &options.vm_size))
        }
    };
    let folder = options.save.unwrap_or_else(|| PathBuf::from("target").join(&place.group));
    fs::create_dir_all(&folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;

    let report = verify(&arm, &place, &checks, interruption()?, say).await?;
    writeln!(io::stdout(), "\n{report}").ok();
    let mut recordings = report.recordings.iter().filter(|recording| !recording.exchanges.is_empty());
    let saved = recordings.try_for_each(|recording| recording.write(&folder));
    if saved.is_ok() {
        say(&format!("To compare the simulator with the exchanges: cargo xtask replay {}", folder.display()));
    }
    if let Some(reason) = &report.group_left {
        let Place { group, subscription, .. } = &place;
        bail!(
            "{group} may still exist and cost money ({reason}). Run: az group delete --subscription {subscription} --name {group}"
        );
    }
    saved?;
    let is_all_as_expected = report.findings.iter().all(|finding| finding.is_as_expected());
    Ok(if is_all_as_expected { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Unlike `eprintln!`, this does not panic on a closed terminal or pipe, which would stop the clean-up.
fn say(text: &str) {
    writeln!(io::stderr(), "{text}").ok();
}

fn select(names: &[String]) -> Result<Vec<Check>> {
    let mut checks = checks();
    let known: Vec<_> = checks.iter().map(|check| check.name).collect();
    if let Some(unknown) = names.iter().find(|name| !known.contains(&name.as_str())) {
        bail!("there is no check {unknown:?}. The checks are: {}", known.join(", "));
    }
    if !names.is_empty() {
        checks.retain(|check| names.iter().any(|name| name == check.name));
    }
    Ok(checks)
}

fn describe_plan(account: &Account, place: &Place, checks: &[Check]) -> String {
    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    for resource in checks.iter().flat_map(|check| check.paid_resources) {
        *counts.entry(resource).or_default() += 1;
    }
    let paid: String = counts.iter().map(|(resource, count)| format!("  {count:2} x {resource}\n")).collect();
    format!(
        "This runs {} checks, {MAX_CONCURRENT_CHECKS} at a time, in the subscription {:?} ({}) at {}.\n\
         It makes the resource group {} in {}, and in that group, each for a few minutes:\n\
         {paid}  virtual networks, NICs, security groups and empty scale sets, which are free\n\
         VMs are of the size {}, and cannot be reached from outside.\n\
         The estimated cost is below 1 US dollar, at list prices for the default size.\n\
         The group is deleted at the end, and after Ctrl-C. Nothing else in the subscription is changed.",
        checks.len(),
        account.name,
        account.subscription,
        account.endpoint,
        place.group,
        place.location,
        place.vm_size,
    )
}

fn is_confirmed() -> Result<bool> {
    say("Go on? [y/N]");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).context("cannot read the answer")?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

/// Ends at the first signal that asks the program to stop. From this call on, no such signal ends the process.
#[cfg(unix)]
fn interruption() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}

/// Ends at the first Ctrl-C.
#[cfg(windows)]
fn interruption() -> Result<impl Future<Output = ()>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move { drop(interrupt.recv().await) })
}
