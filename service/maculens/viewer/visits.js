// The list: which files make a visit, and each visit's answer. Any change withdraws that answer.

import { alike } from "./files.js";
import { analyse, identify } from "./service.js";

export const visits = [];
export const changes = new EventTarget();
let working = false;

const announce = (visit) => changes.dispatchEvent(new CustomEvent("change", { detail: visit }));
export const waiting = () => visits.filter(({ study, problem }) => !study && !problem);
export const failed = () => visits.filter(({ problem }) => problem);
export const visitOf = (file) => visits.find(({ files }) => files.includes(file));

export function change(visit, values = {}) {
  Object.assign(visit, values, { study: null, problem: null, shown: {}, version: visit.version + 1 });
  if (!visit.files.length) visits.splice(visits.indexOf(visit), 1);
  announce(visit);
}

/** Into a visit, or into one of its own. */
export function move(file, target) {
  const old = visitOf(file);
  if (!visits.includes(target)) visits.push((target = { files: [], patient: "", eyes: "", version: 0 }));
  target.files.push(file);
  if (old) change(old, { files: old.files.filter((other) => other !== file) });
  change(target);
}

export function remove(visit, files) {
  for (const { url } of files) URL.revokeObjectURL(url);
  change(visit, { files: visit.files.filter((file) => !files.includes(file)) });
}

/** Returns the file as it is listed. One that is listed already is not listed again. */
export async function add(file, target) {
  const listed = visits.flatMap(({ files }) => files);
  for (const other of listed) {
    if (other.base !== file.base || !(await alike(file, other))) continue;
    URL.revokeObjectURL(file.url);
    other.side = file.side || other.side;
    if (target && target !== visitOf(other)) move(other, target);
    else if (target || visitOf(other).problem) change(visitOf(other));
    return other;
  }
  const { name } = file;
  for (let copy = 2; listed.some((other) => other.name === file.name); copy++) file.name = `${name} (${copy})`;
  move(file, target);
  return file;
}

export function retry() {
  for (const visit of failed()) change(visit);
}

const keyOf = ({ tags }) => tags?.study_instance_uid ?? tags?.patient?.id;

async function group(file) {
  file.tags = await identify(file);
  const own = visitOf(file);
  const home = keyOf(file) && visits.find((visit) => visit !== own && visit.files.some((other) => keyOf(other) === keyOf(file)));
  if (home && own) move(file, home);
}

/** Every file's tags are read first, so that no study is judged without one of its files. */
export async function work() {
  if (working) return;
  working = true;
  while (waiting().length) {
    const unknown = visits.flatMap(({ files }) => files).find(({ tags }) => !tags);
    const [visit] = waiting();
    const { version } = visit;
    try {
      if (unknown) await group(unknown);
      else {
        const study = await analyse(visit);
        if (visit.version === version) visit.study = study;
      }
    } catch (problem) {
      const general = unknown || ["unreachable", "cancelled", "unauthorized"].includes(problem.code);
      for (const each of general ? waiting() : [visit]) {
        if (general || each.version === version) each.problem = problem;
        announce(each);
      }
    }
    if (!unknown) announce(visit);
  }
  working = false;
}
