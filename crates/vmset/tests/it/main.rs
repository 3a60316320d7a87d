//! Provider IDs. Each kind's own tests cover the rest of this crate.
#![allow(clippy::unwrap_used)]

use azure_ccm_vmset::{InvalidProviderId, ProviderId};
use proptest::{prelude::*, test_runner::RngSeed};

const COMPUTE: &str = "/subscriptions/S/resourceGroups/My-RG/providers/Microsoft.Compute";

fn parse(tail: &str) -> Result<ProviderId, InvalidProviderId> {
    format!("azure://{COMPUTE}/{tail}").parse()
}

#[test]
fn a_new_id_has_only_its_group_in_lower_case() {
    let id = ProviderId::of(&format!("{COMPUTE}/virtualMachines/VM").parse().unwrap()).unwrap();
    assert_eq!(
        id.to_string(),
        "azure:///subscriptions/S/resourceGroups/my-rg/providers/Microsoft.Compute/virtualMachines/VM"
    );
    assert_eq!(Ok(id), parse("VIRTUALMACHINES/vm"));
}

#[test]
fn an_instance_may_be_named_after_its_set() {
    assert_eq!(
        parse("virtualMachineScaleSets/a_b/virtualMachines/A_b_12").unwrap(),
        parse("virtualMachineScaleSets/a_b/virtualMachines/12").unwrap()
    );
}

#[test]
fn what_azure_would_answer_404_for_is_malformed() {
    for tail in [
        "virtualMachines/",
        "virtualMachines/vm ",
        "virtualMachines/vm/",
        "virtualMachines/..",
        "virtualMachines/v%6d",
        "disks/d",
        "virtualMachineScaleSets/s",
        "virtualMachineScaleSets/s/virtualMachines/00000a",
        "virtualMachineScaleSets/s/virtualMachines/007",
    ] {
        assert_eq!(parse(tail), Err(InvalidProviderId::Malformed), "{tail}");
    }
    assert_eq!("kind://docker/node".parse::<ProviderId>(), Err(InvalidProviderId::Foreign));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn what_parses_prints_as_itself(tail in "virtualMachine(s|ScaleSets/[aé]/virtualMachines)/[aé_0-2/ ]{0,5}") {
        prop_assert!(parse(&tail).ok().is_none_or(|id| id.to_string().parse() == Ok(id)));
    }
}
