class WorkerLoRAManager:
    pass
