// Usage: cases.js SOURCE [ARGUMENT...]
// A Node that stays, and runs one test case after another. It never sees an answer, so all that it says is the program's word.
//
// Each case gets a fresh module, and the globals and built-in objects as they were at the start. A context of `vm` would
// do that too, but there each use of a global variable is a call into Node, which would make right programs time out.
"use strict";
const fs = require("fs");
const Module = require("module");
const { Writable } = require("stream");

const [ORDERS, DONE] = [3, 5];
// Past these, a fresh Node takes over, so that what cases leak never counts against a later one.
const [MOST_CASES, MOST_GROWTH_BYTES] = [500, 32 << 20];
const { readSync, writeSync, fstatSync } = fs;
const { defineProperty, deleteProperty, getOwnPropertyDescriptor, isExtensible, ownKeys } = Reflect;
const { is } = Object;
const later = setImmediate;

process.argv.splice(1, 1);
const [source, argv] = [process.argv[1], [...process.argv]];
const couldCatchExit = /catch|finally|\.then|uncaughtException|unhandledRejection/.test(fs.readFileSync(source, "utf8"));

let [stdin, hasExited, casesRun] = [null, false, 0];
const openStdin = () => (stdin ??= new fs.ReadStream(null, { fd: 0, autoClose: false }));
const outputs = [1, 2].map(fd => {
  const write = (chunk, _, written) => {
    for (let offset = 0; !hasExited && offset < chunk.length; ) offset += writeSync(fd, chunk, offset);
    written();
  };
  return Object.assign(new Writable({ write }), { fd });
});
[["stdin", openStdin], ["stdout", () => outputs[0]], ["stderr", () => outputs[1]]].forEach(([name, get]) =>
  defineProperty(process, name, { get, configurable: true, enumerable: true }),
);

// An exception stands in for the exit, unless the program could notice. Then Node really ends, and another takes the next case.
const exitForGood = process.exit;
process.exit = code => {
  const pending = process.getActiveResourcesInfo?.() ?? ["unknown"];
  if (hasExited || couldCatchExit || pending.some(kind => kind !== "FSReqCallback")) exitForGood(code);
  if (code !== undefined) process.exitCode = code;
  endCase();
  process.on("uncaughtException", () => {});
  throw new Error("the program has exited");
};

let exitCode = 0;
function endCase() {
  process.removeListener("beforeExit", finishCase);
  process.emit("exit", process.exitCode ?? 0);
  process.on("beforeExit", finishCase);
  [hasExited, exitCode] = [true, (process.exitCode ?? 0) & 255];
  process.removeAllListeners("exit");
  stdin?.removeAllListeners().pause();
}

function finishCase() {
  if (!hasExited) endCase();
  let goesOn = false;
  try {
    goesOn = restore() && ++casesRun < MOST_CASES && process.memoryUsage.rss() < firstBytes + MOST_GROWTH_BYTES;
  } catch {
    // The program has broken something that the next case needs.
  }
  reply[0] = (goesOn ? "!" : ".").charCodeAt(0);
  reply[2] = exitCode;
  writeSync(DONE, reply);
  later(startCase);
}

function startCase() {
  if (readSync(ORDERS, order) === 0) exitForGood(0);
  [stdin, hasExited, process.exitCode, process.argv] = [null, false, undefined, [...argv]];
  delete Module._cache[source];
  Module._load(source, null, true);
}

/** Says whether all is as it was before the first case. */
function restore() {
  for (const name of process.eventNames()) {
    for (const listener of process.rawListeners(name)) if (!listeners.has(listener)) process.removeListener(name, listener);
  }
  outputs.forEach(output => output.removeAllListeners());
  const hasStreams = streams.every((inode, fd) => fstatSync(fd).ino === inode) && outputs.every(output => output.writable);
  return hasStreams && objects.every(restoreObject);
}

function restoreObject([object, properties]) {
  const keys = ownKeys(object);
  for (let index = 0; index < keys.length; index++) {
    if (!properties.has(keys[index]) && !deleteProperty(object, keys[index])) return false;
  }
  for (const [key, first] of properties) {
    const now = getOwnPropertyDescriptor(object, key);
    const isSame = now && is(now.value, first.value) && now.get === first.get && now.configurable === first.configurable;
    if (!isSame && !defineProperty(object, key, first)) return false;
  }
  return isExtensible(object);
}

process.on("beforeExit", finishCase);
const [order, reply] = [new Uint8Array(1), new Uint8Array(5)];
const listeners = new Set(process.eventNames().flatMap(name => process.rawListeners(name)));
const streams = [0, 1, 2].map(fd => fstatSync(fd).ino);
const classes = [Object, Function, Array, String, Number, Boolean, BigInt, Map, Set, RegExp, Date, Error, Promise, Buffer];
const typedArray = Object.getPrototypeOf(Int8Array);
const objects = [globalThis, Math, JSON, console, process, ...[...classes, typedArray].flatMap(it => [it, it.prototype])].map(
  object => [object, new Map(ownKeys(object).map(key => [key, getOwnPropertyDescriptor(object, key)]))],
);
const firstBytes = process.memoryUsage.rss();
later(startCase);
