//! Any command line is flags or an error, and a duration reads back as itself.
#![no_main]

use azure_ccm_component::{clients::KubeFlags, flags, lease::LeaseFlags, logs::LogFlags, serving::ServingFlags};

#[derive(clap::Parser)]
#[command(version = "0")]
struct Flags {
    #[command(flatten)]
    kube: KubeFlags,
    #[command(flatten)]
    lease: LeaseFlags,
    #[command(flatten)]
    logs: LogFlags,
    #[command(flatten)]
    serving: ServingFlags,
}

libfuzzer_sys::fuzz_target!(|line: &str| {
    for duration in line.split([' ', '=']).filter_map(|word| flags::duration(word).ok()) {
        let again = flags::duration(&format!("{}ns", duration.as_nanos())).expect("it is within range");
        assert!(again.abs_diff(duration).as_nanos() <= 8, "{duration:?} became {again:?}");
    }
    match flags::parse::<Flags>(&[], ["program"].into_iter().chain(line.split(' ')).map(Into::into)) {
        Ok(parsed) => drop(parsed.flags.lease.problems()),
        Err(error) => assert!(!error.to_string().is_empty()),
    }
});
