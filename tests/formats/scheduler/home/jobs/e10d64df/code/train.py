print("hello")
with open("model.txt", "w") as file:
    file.write("weights")
