; Windows' `system.` functions. `interface.py` describes them.
; `win64cc` marks Windows' calling convention, and LLVM adapts the registers at each such call.

declare win64cc i32 @windows.QueryPerformanceCounter(ptr)
declare win64cc i32 @windows.QueryPerformanceFrequency(ptr)
declare win64cc i64 @windows.GetTickCount64()
declare win64cc i32 @windows.SwitchToThread()
declare win64cc ptr @windows.CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare win64cc i32 @windows.CloseHandle(ptr)
declare win64cc ptr @windows.GetCurrentThread()
declare win64cc i32 @windows.SetThreadGroupAffinity(ptr, ptr, ptr)
declare win64cc void @windows.InitializeSRWLock(ptr)
declare win64cc void @windows.AcquireSRWLockExclusive(ptr)
declare win64cc void @windows.ReleaseSRWLockExclusive(ptr)
declare win64cc void @windows.InitializeConditionVariable(ptr)
declare win64cc i32 @windows.SleepConditionVariableSRW(ptr, ptr, i32, i32)
declare win64cc void @windows.WakeConditionVariable(ptr)
declare win64cc ptr @windows._aligned_malloc(i64, i64)
declare win64cc void @windows._aligned_free(ptr)

; A caller with fewer arguments leaves the others unread by `function`.
define win64cc i64 @system.call(ptr %function, i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f) #0 {
  %result = call i64 %function(i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f)
  ret i64 %result
}

define i64 @system.call_back(ptr %function) #0 {
  %result = call win64cc i64 %function()
  ret i64 %result
}

; Whole seconds are scaled apart, since ticks times 10**9 would overflow in 15 minutes.
define i64 @system.now() #0 {
  %slot = alloca i64
  call win64cc i32 @windows.QueryPerformanceFrequency(ptr %slot)
  %frequency = load i64, ptr %slot
  call win64cc i32 @windows.QueryPerformanceCounter(ptr %slot)
  %ticks = load i64, ptr %slot
  %seconds = udiv i64 %ticks, %frequency
  %whole = mul i64 %seconds, 1000000000
  %left = urem i64 %ticks, %frequency
  %scaled = mul i64 %left, 1000000000
  %rest = udiv i64 %scaled, %frequency
  %result = add i64 %whole, %rest
  ret i64 %result
}

define i64 @system.coarse_now() #0 {
  %milliseconds = call win64cc i64 @windows.GetTickCount64()
  %result = mul i64 %milliseconds, 1000000
  ret i64 %result
}

; The shortest sleep would last until the next timer tick, up to 16 ms away.
define void @system.nap() #0 {
  call win64cc i32 @windows.SwitchToThread()
  ret void
}

define internal win64cc i32 @begin_thread(ptr %start) #0 {
  %function = load ptr, ptr %start
  call ptr %function(ptr %start)
  ret i32 0
}

; 8 MB of stack are reserved, and not committed (STACK_SIZE_PARAM_IS_A_RESERVATION).
define i1 @system.start_thread(ptr %start) #0 {
  %thread = call win64cc ptr @windows.CreateThread(
      ptr null, i64 8388608, ptr @begin_thread, ptr %start, i32 65536, ptr null)
  %started = icmp ne ptr %thread, null
  br i1 %started, label %close, label %done
close:
  call win64cc i32 @windows.CloseHandle(ptr %thread)
  br label %done
done:
  ret i1 %started
}

define void @system.pin(i64 %processor) #0 {
  %affinity = alloca [2 x i64]  ; GROUP_AFFINITY: a mask, and its group.
  %second_word = getelementptr i64, ptr %affinity, i64 1
  %place = and i64 %processor, 63
  %mask = shl i64 1, %place
  %group = lshr i64 %processor, 6
  store i64 %mask, ptr %affinity
  store i64 %group, ptr %second_word
  %thread = call win64cc ptr @windows.GetCurrentThread()
  call win64cc i32 @windows.SetThreadGroupAffinity(ptr %thread, ptr %affinity, ptr null)
  ret void
}

; The lock has the first word of a monitor, and the condition variable the second.
define void @system.init_monitor(ptr %monitor) #0 {
  %condition = getelementptr i64, ptr %monitor, i64 1
  call win64cc void @windows.InitializeSRWLock(ptr %monitor)
  call win64cc void @windows.InitializeConditionVariable(ptr %condition)
  ret void
}

define void @system.lock(ptr %monitor) #0 {
  call win64cc void @windows.AcquireSRWLockExclusive(ptr %monitor)
  ret void
}

define void @system.unlock(ptr %monitor) #0 {
  call win64cc void @windows.ReleaseSRWLockExclusive(ptr %monitor)
  ret void
}

define void @system.wait(ptr %monitor) #0 {
  %condition = getelementptr i64, ptr %monitor, i64 1
  call win64cc i32 @windows.SleepConditionVariableSRW(ptr %condition, ptr %monitor, i32 -1, i32 0)
  ret void
}

define void @system.notify(ptr %monitor) #0 {
  %condition = getelementptr i64, ptr %monitor, i64 1
  call win64cc void @windows.WakeConditionVariable(ptr %condition)
  ret void
}

define ptr @system.allocate(i64 %bytes, i64 %alignment) #0 {
  %result = call win64cc ptr @windows._aligned_malloc(i64 %bytes, i64 %alignment)
  ret ptr %result
}

define void @system.free(ptr %address) #0 {
  call win64cc void @windows._aligned_free(ptr %address)
  ret void
}

; Large pages need a privilege that programs seldom have.
define void @system.advise_huge_pages(ptr %address, i64 %bytes) #0 {
  ret void
}
