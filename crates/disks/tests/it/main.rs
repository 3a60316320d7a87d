//! Attaching and detaching against the simulator, on a paused clock.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use azure_ccm_arm::{Call, Error as AzureError, Priority, ResourceId, disks::Disk};
use azure_ccm_arm_sim::{Fault, IfNoneMatch, Mode, Sim, Vm};
use azure_ccm_disks::{Attachment, Disks, Error, Lun, Options};
use azure_ccm_vmset::{ProviderId, Registry, conformance};
use futures::future::join_all;
use serde_json::json;
use tokio::time::sleep;

struct Fixture {
    sim: Sim,
    disks: Disks,
    vm: Vm,
    machine: ProviderId,
}

fn disks(sim: &Sim) -> Disks {
    let inventory = conformance::inventory(sim);
    Disks::new(Registry::new(inventory.clone(), azure_ccm_connect::built_in_kinds(&Default::default(), &inventory)))
}

fn of_each_kind() -> impl Iterator<Item = Fixture> {
    [Some(Mode::Uniform), Some(Mode::Flexible), None].into_iter().map(|mode| {
        let sim = Sim::new();
        let vm = sim
            .grow(&mode.map_or_else(|| sim.add_availability_set("set"), |mode| sim.add_scale_set("set", mode)), 1)
            .remove(0);
        Fixture { disks: disks(&sim), machine: vm.provider_id().parse().unwrap(), sim, vm }
    })
}

impl Fixture {
    fn disk(&self, name: impl ToString) -> ResourceId {
        self.sim.add_disk(&name.to_string()).parse().unwrap()
    }

    async fn attach(&self, disks: &[ResourceId]) -> Vec<Result<Lun, Error>> {
        join_all(disks.iter().map(|disk| self.disks.attach(&self.machine, disk, Options::default()))).await
    }

    fn names(&self) -> Vec<String> {
        let vm = self.sim.get(&self.vm.id);
        vm["properties"]["storageProfile"]["dataDisks"]
            .as_array()
            .unwrap()
            .iter()
            .map(|disk| disk["name"].as_str().unwrap().into())
            .collect()
    }

    fn writes(&self) -> usize {
        self.sim.take_calls().iter().filter(|call| call.is_write()).count()
    }

    fn attach_as_an_outsider(&self, name: &str, lun: Lun) {
        let entry = json!({"name": name, "lun": lun, "managedDisk": {"id": self.disk(name)}, "novel": true});
        self.sim.edit(&self.vm.id, |vm| {
            vm["properties"]["storageProfile"]["dataDisks"].as_array_mut().unwrap().push(entry)
        });
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_is_one_write_and_what_cannot_be_attached_fails_alone() {
    for fixture in of_each_kind() {
        let (taken, other) = (fixture.disk("taken"), fixture.sim.add_vm("other", "other"));
        fixture.disks.attach(&other.provider_id().parse().unwrap(), &taken, Options::default()).await.unwrap();
        let mut all = vec![taken.to_string().replace("taken", "missing").parse().unwrap(), taken];
        all.extend((0..9).map(|name| fixture.disk(name)));
        fixture.writes();
        let outcomes = fixture.attach(&all).await;
        assert!(
            matches!(
                &outcomes[..],
                [Err(Error::NoSuchDisk(_)), Err(Error::AttachedElsewhere(_)), Ok(0), .., Ok(7), Err(Error::Full(8))]
            ),
            "{outcomes:?}"
        );
        assert_eq!(fixture.writes(), 1);

        assert!(matches!(fixture.attach(&all[3..4]).await[..], [Ok(1)]));
        assert_eq!(fixture.writes(), 0);
        let (attached, detached) =
            tokio::join!(fixture.attach(&all[10..]), fixture.disks.detach(&fixture.machine, &all[4], false));
        assert!(matches!((&attached[..], detached), ([Ok(2)], Ok(()))));
        assert_eq!(fixture.disks.attachment(&fixture.machine, &all[4]).await.unwrap(), Attachment::Absent);
        assert_eq!(fixture.disks.attachment(&fixture.machine, &all[10]).await.unwrap(), Attachment::Attached(2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_an_outsider_attaches_between_our_read_and_write_stays() {
    for fixture in of_each_kind() {
        let mut is_first = true;
        fixture.sim.inject(move |call| {
            (call.is_write() && std::mem::take(&mut is_first)).then_some(Fault::Delay(Duration::from_secs(5)))
        });
        let (ours, outsider) = ([fixture.disk("ours")], async {
            sleep(Duration::from_secs(3)).await;
            fixture.attach_as_an_outsider("theirs", 0);
        });
        assert!(matches!(tokio::join!(fixture.attach(&ours), outsider).0[..], [Ok(1)]));
        fixture.disks.detach(&fixture.machine, &ours[0], true).await.unwrap();
        assert_eq!(fixture.names(), ["theirs"]);
        assert_eq!(fixture.sim.get(&fixture.vm.id)["properties"]["storageProfile"]["dataDisks"][0]["novel"], true);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_disk_a_deleted_one_and_a_lost_answer_hold_up_no_other() {
    for fixture in of_each_kind() {
        fixture.attach_as_an_outsider("deleted", 0);
        fixture.sim.remove(fixture.disk("deleted").as_str());
        let mut writes = 0;
        fixture.sim.inject(move |call| {
            writes += usize::from(call.is_write());
            let refusal = call.body.to_string().contains("poison").then(|| Fault::code(400, "BadRequest"));
            refusal.or((call.is_write() && writes == 3).then_some(Fault::LoseAnswer))
        });
        let outcomes = fixture.attach(&["first", "poison", "second"].map(|name| fixture.disk(name))).await;
        assert!(matches!(outcomes[..], [Ok(_), Err(Error::Azure(_)), Ok(_)]), "{outcomes:?}");
        assert_eq!(fixture.names(), ["first", "second"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_attachment_is_not_taken_for_done() {
    for fixture in of_each_kind() {
        let disk = [fixture.disk("data")];
        fixture.sim.inject(|call| call.is_write().then_some(Fault::FailOperation));
        assert!(fixture.attach(&disk).await[0].is_err() && fixture.attach(&disk).await[0].is_err());
        fixture.sim.heal();
        assert!(matches!(fixture.attach(&disk).await[..], [Ok(0)]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_detachment_succeeds_if_the_vm_is_gone_but_not_if_it_is_only_unreadable() {
    for fixture in of_each_kind() {
        let disk = [fixture.disk("data")];
        fixture.attach(&disk).await.remove(0).unwrap();
        let faults: [fn() -> Fault; 3] = [
            || Fault::code(404, "NotFound"),
            || Fault::code(500, "InternalError"),
            || Fault::Raw(200, Vec::new(), "{}".into()),
        ];
        for fault in faults {
            fixture.sim.inject(move |call| call.shape.contains("virtualmachines/").then(fault));
            assert!(fixture.disks.detach(&fixture.machine, &disk[0], false).await.is_err());
            assert_eq!(fixture.names(), ["data"]);
        }
        fixture.sim.heal();
        fixture.sim.delete_vm(&fixture.vm);
        fixture.disks.detach(&fixture.machine, &disk[0], false).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn options_and_the_disk_itself_shape_its_entry() {
    let fixture = of_each_kind().next().unwrap();
    let [plain, large, placed, clashing] = ["plain", "large", "placed", "clashing"].map(|name| fixture.disk(name));
    fixture.sim.edit(large.as_str(), |disk| {
        disk["properties"]["diskSizeGB"] = json!(4096);
        disk["tags"] = json!({"writeAcceleratorEnabled": "true"});
    });
    let mut reserving = Options::default();
    reserving.reserved = vec![1];
    let mut placing = Options::default();
    placing.lun = Some(0);
    let requests =
        [(&plain, reserving), (&large, Options::default()), (&placed, placing.clone()), (&clashing, placing)];
    let outcomes =
        join_all(requests.map(|(disk, options)| fixture.disks.attach(&fixture.machine, disk, options))).await;
    assert!(matches!(outcomes[..], [Ok(2), Ok(1), Ok(0), Err(Error::LunConflict(0))]), "{outcomes:?}");
    let entries = &fixture.sim.get(&fixture.vm.id)["properties"]["storageProfile"]["dataDisks"];
    assert_eq!(
        [&entries[1]["caching"], &entries[2]["caching"], &entries[2]["writeAcceleratorEnabled"]],
        [&json!("ReadOnly"), &json!("None"), &json!(true)]
    );
}

#[tokio::test(start_paused = true)]
async fn checks_cost_one_list_of_each_kind_in_ten_minutes() {
    let sim = Sim::new();
    let vms = [
        sim.grow(&sim.add_scale_set("uniform", Mode::Uniform), 20),
        sim.grow(&sim.add_scale_set("flex", Mode::Flexible), 20),
    ]
    .concat();
    let (disks, disk) = (disks(&sim), sim.add_disk("data").parse().unwrap());
    for _ in 0..180 {
        for vm in &vms {
            assert_eq!(disks.attachment(&vm.provider_id().parse().unwrap(), &disk).await.unwrap(), Attachment::Absent);
        }
        sleep(Duration::from_mins(1)).await;
    }
    assert_eq!(sim.take_calls().len(), 2 * 18);
    disks.attach(&vms[0].provider_id().parse().unwrap(), &disk, Options::default()).await.unwrap();
    assert!(sim.calls().iter().all(|call| !call.shape.ends_with("virtualmachines")));
}

#[tokio::test(start_paused = true)]
async fn a_disk_is_made_once_whatever_azure_does_with_if_none_match() {
    for behavior in [IfNoneMatch::Honored, IfNoneMatch::Ignored, IfNoneMatch::Refused] {
        let sim = Sim::new();
        sim.configure(|knobs| knobs.if_none_match = behavior);
        let id: ResourceId = sim.add_disk("old").replace("old", "new").parse().unwrap();
        let client = conformance::inventory(&sim).client().clone();
        let call = Call::new(Priority::Normal);
        client.disks().create(&id, &Disk::empty("eastus", "Premium_LRS", 4), &call).await.unwrap();
        let again = client.disks().create(&id, &Disk::empty("eastus", "Premium_LRS", 8), &call).await;
        assert!(matches!(again, Err(AzureError::Changed(_))));
        assert_eq!(sim.get(id.as_str())["properties"]["diskSizeGB"], 4);
    }
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_is_detached_right_after_it_was_asked_for_ends_up_detached() {
    let fixture = of_each_kind().next().unwrap();
    let disk = [fixture.disk("brief")];
    let (attached, detached) =
        tokio::join!(biased; fixture.attach(&disk), fixture.disks.detach(&fixture.machine, &disk[0], false));
    assert!(matches!((&attached[..], detached), ([Err(Error::Detaching)], Ok(()))));
    assert_eq!(fixture.names(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_detachment_that_azure_refuses_fails_alone() {
    let fixture = of_each_kind().next().unwrap();
    let disks = [fixture.disk("refused"), fixture.disk("other")];
    fixture.attach(&disks).await;
    fixture.sim.inject(|call| {
        let first = &call.body["properties"]["storageProfile"]["dataDisks"][0];
        (first["toBeDetached"] == true).then(|| Fault::code(400, "BadRequest"))
    });
    let outcomes = join_all(disks.iter().map(|disk| fixture.disks.detach(&fixture.machine, disk, false))).await;
    assert!(matches!(outcomes[..], [Err(_), Ok(())]), "{outcomes:?}");
    assert_eq!(fixture.names(), ["refused"]);
}

#[tokio::test(start_paused = true)]
async fn a_shared_disk_is_attached_without_caching() {
    let fixture = of_each_kind().next().unwrap();
    let disk = fixture.disk("shared");
    fixture.sim.edit(disk.as_str(), |disk| disk["properties"]["maxShares"] = json!(2));
    fixture.attach(&[disk]).await;
    assert_eq!(fixture.sim.get(&fixture.vm.id)["properties"]["storageProfile"]["dataDisks"][0]["caching"], "None");
}

#[tokio::test(start_paused = true)]
async fn a_short_spell_of_404s_detaches_no_disk() {
    for fixture in of_each_kind() {
        fixture.attach_as_an_outsider("in-use", 0);
        let mut spell_ends = None;
        fixture.sim.inject(move |call| {
            let is_first_write = call.is_write() && spell_ends.is_none();
            if is_first_write {
                spell_ends = Some(call.at + Duration::from_secs(2));
            }
            let is_denied_disk = call.shape == "disks/*" && spell_ends.is_some_and(|ends| call.at < ends);
            (is_first_write || is_denied_disk).then(|| Fault::code(404, "ResourceNotFound"))
        });
        fixture.attach(&[fixture.disk("new")]).await.remove(0).unwrap();
        assert_eq!(fixture.names(), ["in-use", "new"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_false_404_for_a_disk_does_not_make_its_failed_detachment_a_success() {
    for fixture in of_each_kind() {
        let disk = [fixture.disk("data")];
        fixture.attach(&disk).await.remove(0).unwrap();
        fixture.sim.inject(|call| match call.is_write() {
            true => Some(Fault::code(400, "BadRequest")),
            false => (call.shape == "disks/*").then(|| Fault::code(404, "ResourceNotFound")),
        });
        assert!(fixture.disks.detach(&fixture.machine, &disk[0], false).await.is_err());
        assert_eq!(fixture.names(), ["data"]);
    }
}

#[tokio::test(start_paused = true)]
async fn checks_come_to_show_a_disk_that_someone_else_has_attached() {
    for fixture in of_each_kind() {
        let disk = fixture.disk("theirs");
        let check = async || fixture.disks.attachment(&fixture.machine, &disk).await.unwrap();
        assert_eq!(check().await, Attachment::Absent);
        fixture.attach_as_an_outsider("theirs", 3);
        for _ in 0..10 {
            sleep(Duration::from_secs(61)).await;
            check().await;
        }
        assert_eq!(check().await, Attachment::Attached(3));
    }
}
