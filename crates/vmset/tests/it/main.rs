//! Provider IDs, and the choice of IP configuration.
#![allow(clippy::unwrap_used)]

use azure_ccm_arm::network::{Family, IpConfiguration};
use azure_ccm_vmset::{InvalidProviderId, Pool, PoolOutcome, ProviderId, Skip, toolkit::edit_pools};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;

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

#[test]
fn a_pool_goes_on_the_primary_configuration_of_its_family_unless_another_balancer_has_the_nic() {
    let pool = |balancer: &str, family| {
        let id = format!(
            "/subscriptions/s/resourceGroups/g/providers/Microsoft.Network/loadBalancers/{balancer}/backendAddressPools/{family:?}"
        );
        [Pool { id: id.parse().unwrap(), family }]
    };
    let mut nic: Vec<IpConfiguration> =
        serde_json::from_str(&json!([{}, {"properties": {"primary": true}}]).to_string()).unwrap();
    assert_eq!(edit_pools(&mut nic, &pool("k", Family::V6), &[]), PoolOutcome::Unchanged);
    assert_eq!(edit_pools(&mut nic, &pool("k", Family::V4), &[]), PoolOutcome::Written);
    assert_eq!(edit_pools(&mut nic, &pool("K-internal", Family::V4), &[]), PoolOutcome::Written);
    assert_eq!(edit_pools(&mut nic, &pool("other", Family::V4), &[]), PoolOutcome::Skipped(Skip::OnOtherLoadBalancer));
    assert_eq!(nic.iter().map(|configuration| configuration.properties.pools.len()).collect::<Vec<_>>(), [0, 2]);
}
